#include "channel/rail_dialer.hpp"

#include <algorithm>

#include "base/format.hpp"
#include "base/text.hpp"
#include "channel/rdm_upgrade.hpp"
#include "transport/msg/listener.hpp"

namespace weft::detail {
namespace {

using namespace std::chrono_literals;
using protocol::hello;

// Long enough to fall back from one provider to the next.
constexpr auto rejoin_timeout = 4s;
constexpr auto min_retry_delay = 50ms;
constexpr unsigned max_backoff_exponent = 4;
constexpr unsigned max_unverified_attempts = 3;
constexpr unsigned max_source_port_attempts = 64;
constexpr std::size_t max_advertisements = 64;

// Of the errors of several addresses, the first with the highest priority is reported.
int get_error_priority(status error) noexcept {
  if (error == status::version_mismatch || error == status::authentication_failed) return 3;
  if (error == status::connection_refused) return 2;
  return error == status::ok ? 0 : 1;
}

}  // namespace

rail_dialer::path::path(rail_dialer& parent, std::size_t index, location peer, std::optional<location> source)
    : index(index),
      peer(std::move(peer)),
      source(std::move(source)),
      server_name(parent.server_name_.empty() ? this->peer.host : parent.server_name_),
      retry_timer(parent.engine_, [&parent, this] { parent.on_timer(*this); }) {
  // The zone of a link-local address is not part of a certificate's name.
  server_name = remove_zone(server_name);
}

const msg_ep* rail_dialer::path::get_endpoint() const noexcept {
  if (tls_attempt) return tls_attempt->get_endpoint();
  return attempt ? attempt->get_endpoint() : nullptr;
}

void rail_dialer::path::end_attempt() noexcept {
  attempt.reset();
  tls_attempt.reset();
  rdm_handshake.reset();
  security = {};
  overflow_connection.reset();
  retry_timer.cancel();
}

rail_dialer::rail_dialer(engine& io_engine, const std::vector<location>& peers, const std::optional<location>& source,
                         const hello& local_hello, rail_handler on_rail, failure_handler on_unreachable,
                         const std::string& host_name)
    : engine_(io_engine),
      on_rail_(std::move(on_rail)),
      on_unreachable_(std::move(on_unreachable)),
      hello_(local_hello),
      server_name_(io_engine.get_options().tls.server_name.empty() ? host_name
                                                                   : io_engine.get_options().tls.server_name) {
  // All rails share one packet size, and post their receives before they know which rail the server accepted first.
  for (const auto& provider : io_engine.get_connected_providers()) {
    if (local_hello.type != hello::hello_type::single_rail)
      hello_.packet_size = std::min(hello_.packet_size, msg_rail::get_packet_size(provider->get_traits()));
  }
  if (local_hello.type == hello::hello_type::discover_rails) remaining_advertisements_ = max_advertisements;
  add_rdm_requirement(io_engine, hello_);
  if (peers.size() == 1 && io_engine.allows_shared_memory()) shm_upgrade_.emplace(io_engine);
  for (const location& peer : peers)
    dial_path(*paths_.emplace_back(std::make_unique<path>(*this, paths_.size(), peer, source)));
}

void rail_dialer::close() noexcept {
  shm_upgrade_.reset();
  for (const auto& rail_path : paths_) rail_path->end_attempt();
}

hello rail_dialer::make_hello(hello base_hello, const std::optional<ofi::socket_address>& peer,
                              const rail_security& security) {
  if (shm_upgrade_) shm_upgrade_->add_to_hello(base_hello, peer, security);
  return base_hello;
}

void rail_dialer::dial_path(path& rail_path) {
  hello_.rail = rail_path.rail = protocol::make_rail_id(++serial_, rail_path.index);
  if (engine_.get_credentials()) {
    const auto make_request = [this, base_hello = hello_](const msg_ep& connection, const rail_security& security) {
      const auto peer = ofi::socket_address::from_numeric(connection.get_connection_info().remote);
      return adapt_hello(make_hello(base_hello, peer, security), connection.get_traits());
    };
    rail_path.tls_attempt = make_owned<tls_dialer>(
        engine_, rail_path.peer, rail_path.source, rail_path.server_name,
        is_encrypted_ || engine_.get_options().tls.encrypt_data, hello_, make_request,
        [this, &rail_path](dialer::dial_result result, rail_security security, owned<msg_rail> overflow_connection) {
          rail_path.security = std::move(security);
          rail_path.overflow_connection = std::move(overflow_connection);
          on_dialled(rail_path, std::move(result));
        });
  } else {
    const auto make_endpoint = [this, base_hello = hello_](const ofi::provider& provider, const fi_info& route) {
      const auto peer = ofi::socket_address::from_native(route.dest_addr, route.dest_addrlen);
      return make_msg_rail_factory(engine_, make_hello(base_hello, peer, {}))(provider, route);
    };
    rail_path.attempt = make_owned<dialer>(
        engine_, rail_path.peer, rail_path.source, make_endpoint,
        [this, &rail_path](dialer::dial_result result) { on_dialled(rail_path, std::move(result)); });
  }
  if (server_channel_id_) {
    rail_path.retry_timer.expire_after(rejoin_timeout);
  } else if (hello_.peer_timeout_ms != 0) {
    rail_path.retry_timer.expire_after(std::max<clock::duration>(1ms * hello_.peer_timeout_ms, handshake_timeout));
  }
}

void rail_dialer::on_timer(path& rail_path) {
  if (!rail_path.is_dialling()) return dial_path(rail_path);
  on_failure(rail_path, {status::timed_out,
                         "the handshake timed out with no response: the server is frozen, or the link is down"});
}

hello rail_dialer::validate_reply(const dialer::dial_result& result) const {
  if (!result.connection && result.rejection_data.empty()) throw failure(result.error, result.error_text);
  const hello reply = hello::decode(result.connection ? result.connection->get_private_data() : result.rejection_data);
  if (shm_upgrade_ && reply.type == hello::hello_type::needs_shared_memory)
    throw shm_upgrade_->explain_rejection(reply);
  reply.expect_acceptance();
  if (!result.connection || reply.kind != hello_.kind || reply.rdm_provider != hello_.rdm_provider)
    protocol::throw_malformed("the listener's acceptance is inconsistent with the request");
  if (reply.packet_size > hello_.packet_size)
    protocol::throw_malformed("accepted packet size {} exceeds requested size {}", reply.packet_size,
                              hello_.packet_size);
  validate_server_id(reply);
  return reply;
}

void rail_dialer::validate_server_id(const hello& reply) const {
  if (!server_channel_id_ || reply.channel == *server_channel_id_) return;
  throw failure(status::connection_refused, "the address belongs to another server than the channel's other rails");
}

void rail_dialer::on_dialled(path& rail_path, dialer::dial_result result) {
  hello reply;
  connected_rail new_rail{};
  try {
    reply = validate_reply(result);
    if (engine_.get_rail_provider()) return upgrade_to_rdm(rail_path, std::move(result.connection), reply);
    new_rail = shm_upgrade_ ? shm_upgrade_->finish_handshake(hello_, reply, std::move(result.connection))
                            : as_rail(rail_path.rail, std::move(result.connection), reply);
  } catch (const failure& cause) {
    // The kernel has reused the source port of a shared-memory channel. A new attempt gets another port.
    if (shm_upgrade_ && cause.get_code() == status::address_in_use && !result.rejection_data.empty()) {
      if (++rail_path.failure_count == max_source_port_attempts) {
        if (engine_.requires_shared_memory()) return on_failure(rail_path, cause);
        shm_upgrade_.reset();
      }
      return dial_path(rail_path);
    }
    return on_failure(rail_path, cause);
  }
  on_opened(rail_path, std::move(new_rail), reply);
}

void rail_dialer::upgrade_to_rdm(path& rail_path, msg_ep_ptr bootstrap_connection, const hello& reply) {
  const auto on_open = [this, &rail_path, reply](const failure* error) {
    try {
      if (error) return on_failure(rail_path, *error);
      validate_server_id(reply);  // Another path may have opened meanwhile.
    } catch (const failure& cause) {
      return on_failure(rail_path, cause);
    }
    on_opened(rail_path, as_rail(rail_path.rail, std::move(rail_path.rdm_handshake)), reply);
  };
  rail_path.rdm_handshake = make_owned<rdm::rdm_rail>(engine_, std::move(bootstrap_connection),
                                                      rdm::rdm_rail::side::client, rail_path.index, on_open);
}

void rail_dialer::on_opened(path& rail_path, connected_rail new_rail, const hello& reply) {
  try {
    secure_rail(new_rail, rail_path.security, std::move(rail_path.overflow_connection), tls::session::side::client);
  } catch (const std::bad_alloc&) {
    return on_failure(rail_path, {status::no_memory, "no memory is available for the rail"});
  }
  is_encrypted_ = is_encrypted_ || new_rail.security.is_encrypted;
  rail_path.end_attempt();
  shm_upgrade_.reset();
  rail_path.failure_count = 0;
  rail_path.is_unverified = false;
  const location& remote = new_rail.transport->get_connection_info().remote;
  if (!std::ranges::contains(connected_addresses_, remote)) connected_addresses_.push_back(remote);
  if (!std::exchange(server_channel_id_, reply.channel)) {
    hello_.type = hello::hello_type::join;
    server_name_ = rail_path.server_name;
    for (const auto& other : paths_) {
      if (other.get() != &rail_path)
        other->retry_timer.expire_after(other->is_dialling() ? rejoin_timeout : min_retry_delay);
    }
  }
  // A copy, since the handler may replace itself.
  const rail_handler handler = on_rail_;
  handler(std::move(new_rail), reply);
}

void rail_dialer::on_failure(path& rail_path, const failure& cause) {
  rail_path.end_attempt();
  if (server_channel_id_) {
    if (rail_path.failure_count++ == 0) {
      engine_.log(log_level::warning, "cannot open a rail to " + rail_path.peer.to_string() + ": " + cause.what());
    }
    if (rail_path.is_unverified && rail_path.failure_count == max_unverified_attempts) return;
    return rail_path.retry_timer.expire_after(min_retry_delay *
                                              (1U << std::min(rail_path.failure_count, max_backoff_exponent)));
  }
  if (cause.get_code() == status::version_mismatch)
    engine_.log(log_level::warning, format_text("cannot connect to {}: {}", rail_path.peer.to_string(), cause.what()));
  if (get_error_priority(cause.get_code()) > get_error_priority(error_)) error_ = cause.get_code();
  error_texts_.push_back(paths_.size() == 1 ? cause.what() : rail_path.peer.to_string() + ": " + cause.what());
  if (error_texts_.size() == paths_.size()) on_unreachable_(error_, join(error_texts_, "; "));
}

void rail_dialer::schedule_redial(protocol::rail_id lost_rail) {
  paths_[protocol::get_path_index(lost_rail)]->retry_timer.expire_after(min_retry_delay);
}

void rail_dialer::add_advertised_address(std::string_view host) {
  if (remaining_advertisements_ == 0 || paths_.size() == protocol::max_paths) return;
  --remaining_advertisements_;
  // Accept only a numeric address, with the server's port, that is neither loopback nor wildcard.
  const auto address = ofi::socket_address::from_numeric({std::string(host), connected_addresses_.front().port});
  if (!address || address->is_loopback() || address->is_wildcard()) return;
  const location peer = address->to_location();
  if (std::ranges::contains(connected_addresses_, peer) || std::ranges::contains(paths_, peer, &path::peer)) return;
  for (const auto& port : ofi::get_local_addresses()) {
    if (!port.address.is_same_network(*address, port.prefix) || port.address.is_same_network(*address)) continue;
    if (!engine_.get_allowed_ports().allows(port)) continue;
    path& rail_path =
        *paths_.emplace_back(std::make_unique<path>(*this, paths_.size(), peer, port.address.to_location()));
    rail_path.is_unverified = true;
    return dial_path(rail_path);
  }
}

}  // namespace weft::detail
