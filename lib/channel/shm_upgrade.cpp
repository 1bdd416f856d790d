#include "channel/shm_upgrade.hpp"

#include "ofi/resources.hpp"
#include "transport/msg/listener.hpp"
#include "transport/shm/mapping.hpp"

namespace weft::detail {
namespace {

using protocol::hello;
using transport_upgrade = hello::transport_upgrade;
using handshake_response = shm::server_handshake::response;

constexpr const char* other_namespace_reason = "the peer is on this host, but in another network namespace";
constexpr const char* no_upgrade_reason =
    "the peer has named another provider or several addresses, or has disabled shared memory";

// A link costs more than a network channel: its mapping, and three descriptors during the handshake. Throws `failure`.
void check_link_resources(bool is_required) {
  if (!is_required && !ofi::has_spare_descriptors())
    throw failure(status{EMFILE}, "this process uses more than half of its descriptors (ulimit -n)");
  shm::check_address_space(is_required);
}

failure make_upgrade_failure(const std::string& reason) {
  return {status::connection_refused, "provider shm is named, but the channel cannot use shared memory: " + reason};
}

void log_network_fallback(engine& io_engine, const location& peer, const std::string& reason) {
  io_engine.log(log_level::info, "the channel with " + peer.to_string() + " does not use shared memory: " + reason);
}

bool is_on_this_host(const hello& peer) {
  return peer.upgrade != transport_upgrade::none && peer.host_id == shm::get_host_id();
}

// Any process can read the name of the client's socket, and bind it in another network namespace. If the server
// connected there, that process could relay the handshake and keep the memory. So with credentials, a server in another
// namespace derives another name, which only the two sides can compute.
std::uint64_t derive_socket_name(const hello& client, const rail_security& security) {
  if (!security.records) return client.channel;
  return security.records->export_secret("EXPORTER-weft-shm " + shm::get_network_namespace_id(), 0);
}

connected_rail make_replacement_rail(const msg_ep& replaced, protocol::rail_id id,
                                     std::unique_ptr<shm::shm_rail> new_rail) {
  shm::shm_rail* const link = new_rail.get();
  return {.id = id,
          .transport = {new_rail.release(), rail_deleter{&replaced.get_engine()}},
          .shm_link = link,
          .network_memory = replaced.get_traits().registers_per_endpoint ? nullptr : &replaced.get_registrar()};
}

}  // namespace

void shm_upgrade_request::add_to_hello(hello& local_hello, const std::optional<ofi::socket_address>& peer,
                                       const rail_security& security) {
  const bool is_required = engine_.requires_shared_memory();
  local_hello.upgrade = transport_upgrade::shm_unreachable;
  local_hello.host_id = shm::get_host_id();
  is_address_local_ = peer && ofi::is_local(*peer);
  if (!is_address_local_) {
    if (is_required) throw make_upgrade_failure("the address is not in this host's network namespace");
    return;
  }
  try {
    check_link_resources(is_required);
    if (!handshake_ || security.records) handshake_.emplace(derive_socket_name(local_hello, security));
    local_hello.upgrade = is_required ? transport_upgrade::shm_required : transport_upgrade::shm_requested;
  } catch (const failure& cause) {
    if (is_required) throw;
    local_hello.upgrade = transport_upgrade::shm_failed;
    local_error_text_ = cause.what();
  }
}

connected_rail shm_upgrade_request::finish_handshake(const hello& local_hello, const hello& reply,
                                                     msg_ep_ptr accepted) {
  auto handshake = std::exchange(handshake_, std::nullopt);
  std::string reason = explain_missing_offer(reply);
  try {
    if (handshake && reply.upgrade == transport_upgrade::shm_offered) {
      // Concurrent connects all pass the first check before any of them maps its memory.
      shm::check_address_space(engine_.requires_shared_memory());
      auto new_rail =
          handshake->complete(engine_, {local_hello.secret, reply.channel}, accepted->get_connection_info());
      return make_replacement_rail(*accepted, local_hello.rail, std::move(new_rail));
    }
  } catch (const failure& cause) {
    reason = cause.what();
  }
  if (engine_.requires_shared_memory()) throw make_upgrade_failure(reason);
  if (is_address_local_ || is_on_this_host(reply))
    log_network_fallback(engine_, accepted->get_connection_info().remote, reason);
  return as_rail(local_hello.rail, std::move(accepted), reply);
}

std::string shm_upgrade_request::explain_missing_offer(const hello& reply) const {
  if (!local_error_text_.empty()) return local_error_text_;
  if (reply.upgrade == transport_upgrade::none) return no_upgrade_reason;
  if (reply.upgrade != transport_upgrade::shm_unreachable) return "the server failed to set it up; see its log";
  if (is_on_this_host(reply)) return other_namespace_reason;
  return is_address_local_ ? "the address is local, but the port is forwarded to another host"
                           : "the peer is on another host";
}

failure shm_upgrade_request::explain_rejection(const hello& reply) const {
  return make_upgrade_failure(explain_missing_offer(reply));
}

std::shared_ptr<shm_upgrade_offer> shm_upgrade_offer::try_create(engine& io_engine, const location& client_address,
                                                                 const hello& client, const rail_security& security,
                                                                 hello& reply) {
  if (client.type == hello::hello_type::join) return nullptr;
  const bool is_required = io_engine.requires_shared_memory() || client.upgrade == transport_upgrade::shm_required;
  const bool is_requested =
      (client.upgrade == transport_upgrade::shm_requested || client.upgrade == transport_upgrade::shm_required) &&
      client.type != hello::hello_type::multi_rail;
  std::string reason = io_engine.allows_shared_memory() ? no_upgrade_reason : "this side's options exclude it";
  if (io_engine.allows_shared_memory() && client.upgrade != transport_upgrade::none) {
    reply.upgrade = transport_upgrade::shm_unreachable;
    reply.host_id = shm::get_host_id();
    reason = is_on_this_host(client) ? other_namespace_reason : "the peer is on another host";
    if (client.upgrade == transport_upgrade::shm_failed) reason = "the client failed to set it up; see its log";
    try {
      if (is_requested) {
        check_link_resources(is_required);
        auto offer =
            std::make_shared<shm_upgrade_offer>(io_engine, derive_socket_name(client, security), client, reply);
        reply.upgrade = transport_upgrade::shm_offered;
        return offer;
      }
    } catch (const failure& cause) {
      if (cause.get_code() != status::connection_refused) {
        reply.upgrade = transport_upgrade::shm_failed;
        reason = cause.what();
      }
    }
    if (!is_required && is_on_this_host(client)) log_network_fallback(io_engine, client_address, reason);
  }
  if (!is_required) return nullptr;
  reply.type = hello::hello_type::needs_shared_memory;
  throw make_upgrade_failure(reason);
}

shm_upgrade_offer::shm_upgrade_offer(engine& io_engine, std::uint64_t socket_name, const hello& client,
                                     const hello& reply)
    : engine_(io_engine.get_shared()),
      poller_(io_engine.use_service<shm::poller>()),
      client_(client),
      handshake_(socket_name, {client.secret, reply.channel}),
      deadline_(io_engine, [this] { finish_handshake(handshake_.read_final_response(), status::ok); }) {}

void shm_upgrade_offer::await_response(msg_ep_ptr accepted, rail_callback on_complete) {
  accepted_ = std::move(accepted);
  accepted_->set_observer(*this);
  on_complete_ = std::move(on_complete);
  self_ = shared_from_this();
  try {
    engine_->register_closable(*this);
    poller_.watch(handshake_.get_socket(), *this);
    deadline_.expire_after(handshake_timeout);
  } catch (const failure&) {
    finish_handshake(handshake_.read_final_response(), status::ok);
  }
}

void shm_upgrade_offer::on_readable() {
  if (!self_) return;
  const handshake_response client_response = handshake_.read_response();
  if (client_response != handshake_response::pending) finish_handshake(client_response, status::ok);
}

// A client that has upgraded closes the connection, and that event may precede its response.
void shm_upgrade_offer::on_disconnected(msg_ep& /*endpoint*/, status cause) {
  finish_handshake(handshake_.read_final_response(), cause);
}

void shm_upgrade_offer::finish_handshake(handshake_response client_response, status connection_status) {
  deadline_.cancel();
  closable::unlink();
  poller_.unwatch(handshake_.get_socket());
  engine_->destroy_unlocked(std::move(self_));
  msg_ep_ptr accepted = std::move(accepted_);
  std::optional<connected_rail> new_rail;
  std::string error_text;
  try {
    if (client_response == handshake_response::accepted) {
      new_rail = make_replacement_rail(*accepted, client_.rail,
                                       handshake_.complete(*engine_, accepted->get_connection_info()));
    } else if (connection_status != status::ok) {
      error_text = describe(connection_status);
    } else if (const char* reason = "the client did not accept the offer"; engine_->requires_shared_memory()) {
      error_text = make_upgrade_failure(reason).what();
    } else {
      log_network_fallback(*engine_, accepted->get_connection_info().remote, reason);
      new_rail = as_rail(client_.rail, std::move(accepted), client_);
    }
  } catch (const failure& cause) {
    error_text = cause.what();
  }
  std::exchange(on_complete_, nullptr)(std::move(new_rail), error_text);
}

}  // namespace weft::detail
