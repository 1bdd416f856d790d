#include "channel/tls_link.hpp"

#include "tls/credentials.hpp"
#include "transport/handshake_scheduler.hpp"

namespace weft::detail {
namespace {

// Fits the receives of every kind of connection.
constexpr std::size_t max_link_packet_size = protocol::min_packet_size;
constexpr std::size_t max_link_packets = 128;

static_assert(max_link_packet_size <= rdm::control_message::max_size);

}  // namespace

tls_parameters tls_parameters::decode(std::string_view message) {
  if (message.size() < size)
    protocol::throw_malformed("the TLS parameters have {} bytes, but need {}", message.size(), size);
  return {message[0] != 0, message[1] != 0};
}

protocol::hello::transport_upgrade get_credentials_kind(const engine& io_engine) noexcept {
  using enum protocol::hello::transport_upgrade;
  if (!io_engine.get_credentials()) return none;
  return io_engine.get_credentials()->has_certificates() ? tls_certificate : tls_key;
}

std::shared_ptr<const tls::context> reload_credentials(engine& io_engine) {
  tls::credentials& credentials = *io_engine.get_credentials();
  if (auto warning = credentials.reload()) io_engine.log(log_level::warning, std::move(*warning));
  return credentials.get_context();
}

msg_ep::factory make_tls_link_factory(engine& io_engine, const protocol::hello& clear_hello, bool may_become_rail) {
  return [&io_engine, clear_hello, may_become_rail](const ofi::provider& /*provider*/, const fi_info& entry) {
    const ofi::provider& provider = *io_engine.get_authentication_provider();
    const bool is_main = may_become_rail && !io_engine.get_rail_provider();
    return make_owned<msg_rail>(
        io_engine, provider, entry, clear_hello.encode(),
        is_main ? msg_rail::get_packet_size(provider.get_traits()) : rdm::control_message::max_size,
        is_main ? msg_rail::rail_kind::main : msg_rail::rail_kind::bootstrap);
  };
}

std::string describe_addresses(const msg_ep& connection, tls::session::side local_side) {
  const connection_info& info = connection.get_connection_info();
  // A client may have dialled the wildcard address.
  const auto peer = ofi::get_socket_address(connection.get_socket(), ::getpeername);
  location client = info.local;
  location server = peer ? peer->to_location() : info.remote;
  if (local_side == tls::session::side::server) std::swap(client, server);
  for (location* const address : {&client, &server}) address->host = remove_zone(address->host);
  return format_text("from {} to {}", client.to_string(), server.to_string());
}

std::string make_source_binding(const ofi::provider& provider, const std::string& client_host) {
  return (provider.get_traits().has_inheritable_sockets ? "tcp " : "rdma ") + remove_zone(client_host);
}

protocol::hello make_token_hello(protocol::hello base_hello, const tls::session& records, tls::session::side sender,
                                 std::string_view binding) {
  const std::string_view label =
      sender == tls::session::side::client ? "EXPORTER-weft-rail-client" : "EXPORTER-weft-rail-server";
  base_hello.upgrade = protocol::hello::transport_upgrade::tls_token;
  base_hello.channel = records.export_secret(label, 0);
  base_hello.secret = records.export_secret(label, 1, binding);
  return base_hello;
}

msg_ep::factory make_token_rail_factory(engine& io_engine, const protocol::hello& token_hello) {
  return [&io_engine, token_hello](const ofi::provider& provider, const fi_info& entry) {
    return make_owned<msg_rail>(io_engine, provider, entry, token_hello.encode(),
                                msg_rail::get_packet_size(provider.get_traits()));
  };
}

tls_link::tls_link(engine& io_engine, msg_ep_ptr connection, owner& link_owner, std::optional<std::string> server_name,
                   handshake_priority priority)
    : engine_(io_engine),
      connection_(static_cast<msg_rail*>(connection.release())),
      owner_(link_owner),
      server_name_(std::move(server_name)),
      priority_(priority) {
  connection_->start(*this);
  if (!server_name_) return;
  input_.emplace_back();
  schedule_input();
}

void tls_link::schedule_input() {
  if (input_task_.is_linked()) return;
  try {
    engine_.use_service<handshake_scheduler>().schedule_step(connection_->get_connection_info().remote.host, priority_,
                                                             input_task_);
  } catch (const std::bad_alloc&) {
    engine_.defer_throttled(input_task_);
  }
}

void tls_link::on_packet(rail& /*source*/, packet& received, bool /*may_retain*/) {
  if (received.size > max_link_packet_size || ++packet_count_ > max_link_packets) {
    if (is_receiving_) {
      fail({status::authentication_failed,
            format_text("the TLS handshake exceeds {} packets of {} bytes", max_link_packets, max_link_packet_size)});
    }
    if (connection_) owner_.on_link_lost();
    return;
  }
  if (!is_receiving_) return;
  input_.emplace_back(to_text(received.get_bytes()));
  // A message cannot wait: the packets that follow it may belong to the rail.
  records_ && records_->is_established() ? process_input() : schedule_input();
}

// The peer's last packet may be the reason.
void tls_link::on_lost(rail& /*source*/, status /*cause*/) {
  if (input_.size() == 1 && records_) process_input();
  if (connection_) owner_.on_link_lost();
}

void tls_link::process_input() {
  try {
    while (connection_ && !input_.empty()) {
      std::string next = std::move(input_.front());
      input_.pop_front();
      process_packet(std::as_writable_bytes(std::span(next)));
    }
  } catch (const failure& cause) {
    fail(cause);
  } catch (const std::bad_alloc&) {
    fail({status::no_memory, "no memory is available for the TLS handshake"});
  }
}

void tls_link::process_packet(segment bytes) {
  if (!records_) {
    using side = tls::session::side;
    // A client has reloaded them for the tag of its request.
    records_ = server_name_ ? std::make_shared<tls::session>(engine_.get_credentials()->get_context(), side::client,
                                                             *server_name_)
                            : std::make_shared<tls::session>(reload_credentials(engine_), side::server);
  }
  if (records_->is_established()) return owner_.on_message(to_text(bytes.first(records_->decrypt(bytes))));
  try {
    records_->advance_handshake(bytes);
  } catch (const failure&) {
    send_handshake_output();
    throw;
  }
  send_handshake_output();
  if (records_->is_established()) owner_.on_authenticated();
}

void tls_link::send_handshake_output() {
  const std::string output = records_->take_handshake_output();
  for (const_segment unsent = to_bytes(output); !unsent.empty();) {
    const const_segment part = unsent.first(std::min(unsent.size(), max_link_packet_size));
    packet_ptr outgoing = connection_->allocate(part.size());
    std::ranges::copy(part, outgoing->data);
    outgoing->size = static_cast<std::uint32_t>(part.size());
    connection_->send(std::move(outgoing));
    unsent = unsent.subspan(part.size());
  }
}

void tls_link::send_message(std::string_view message) {
  const std::size_t capacity = message.size() + tls::session::get_overhead(message.size());
  packet_ptr outgoing = connection_->allocate(capacity);
  outgoing->size = static_cast<std::uint32_t>(records_->encrypt(to_bytes(message), {}, {outgoing->data, capacity}));
  connection_->send(std::move(outgoing));
}

void tls_link::stop_receiving() noexcept {
  is_receiving_ = false;
  input_.clear();
}

void tls_link::fail(const failure& cause) {
  stop_receiving();
  records_.reset();
  if (connection_) owner_.on_failure(cause);
}

owned<msg_rail> tls_link::release_connection() noexcept {
  input_task_.cancel();
  connection_->stop();
  return std::move(connection_);
}

void tls_link::close() noexcept {
  input_task_.cancel();
  connection_.reset();
}

}  // namespace weft::detail
