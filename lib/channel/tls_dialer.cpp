#include "channel/tls_dialer.hpp"

#include "base/text.hpp"
#include "transport/msg/passive_endpoint.hpp"

namespace weft::detail {
namespace {

std::optional<location> clear_port(const std::optional<location>& source) {
  return source.transform([](const location& address) { return location{address.host, 0}; });
}

std::string find_source_host(const fi_info& route) {
  auto source = ofi::socket_address::from_native(route.src_addr, route.src_addrlen);
  if (!source || source->is_wildcard())
    source = ofi::socket_address::from_native(route.dest_addr, route.dest_addrlen).and_then(ofi::find_source_address);
  if (!source) throw failure(status::address_not_available, "cannot find the source address of the rail");
  return source->host();
}

}  // namespace

// The link's domain has no remote access, so a side that does not encrypt prefers a second connection, for zero-copy
// RMA. A rail that needs posted receives is always a second connection, since the link becomes its overflow connection.
tls_dialer::tls_dialer(engine& io_engine, location peer, const std::optional<location>& source, std::string server_name,
                       bool encrypts_data, protocol::hello base_hello, hello_factory make_hello, callback on_done)
    : engine_(io_engine),
      peer_(std::move(peer)),
      source_(source),
      server_name_(std::move(server_name)),
      clear_hello_(std::move(base_hello)),
      make_hello_(std::move(make_hello)),
      on_done_(std::move(on_done)),
      prefers_tcp_(io_engine.get_connected_providers().front()->get_name() ==
                   io_engine.get_authentication_provider()->get_name()),
      prefers_link_(io_engine.get_rail_provider() ||
                    (prefers_tcp_ && encrypts_data &&
                     !io_engine.get_authentication_provider()->get_traits().needs_posted_receives)),
      may_keep_connection_(prefers_link_ || prefers_tcp_ ||
                           (io_engine.get_options().allow_fallback &&
                            has_connected_provider(io_engine, io_engine.get_authentication_provider()->get_name()))),
      security_{.is_encrypted = encrypts_data} {
  clear_hello_.secret = tls::make_request_tag(*reload_credentials(io_engine), get_request_nonce(clear_hello_));
  clear_hello_.upgrade = get_credentials_kind(io_engine);
  clear_hello_.rdm_provider.clear();
  // Only one of the two connections can have the source port.
  if (prefers_link_) source_ = clear_port(source);
  link_source_ = prefers_link_ ? source : clear_port(source);
  // The provider may still hold a fixed port when the second attempt starts.
  clear_hello_.host_id = link_source_ && link_source_->port != 0 ? second_attempt_id : 0;
  dial_link();
}

void tls_dialer::dial_link() {
  dialer_ = make_owned<dialer>(
      engine_, peer_, link_source_, make_tls_link_factory(engine_, clear_hello_, may_keep_connection_),
      std::bind_front(&tls_dialer::on_link_dialled, this), engine_.get_authentication_provider()->get_name());
}

const msg_ep* tls_dialer::get_endpoint() const noexcept {
  if (link_) return &link_->get_connection();
  return dialer_ ? dialer_->get_endpoint() : nullptr;
}

bool tls_dialer::is_retry_requested(const dialer::dial_result& result) const {
  if (result.rejection_data.empty() || clear_hello_.host_id == second_attempt_id) return false;
  try {
    return protocol::hello::decode(result.rejection_data).type == protocol::hello::hello_type::address_in_use;
  } catch (const failure&) {
    return false;  // The caller of the dialer reports that.
  }
}

void tls_dialer::on_link_dialled(dialer::dial_result result) {
  dialer_.reset();
  if (is_retry_requested(result)) {
    clear_hello_.host_id = second_attempt_id;
    return dial_link();
  }
  if (!result.connection) {
    const bool has_no_listener = result.error == status::connection_refused && result.rejection_data.empty();
    return has_no_listener && !prefers_tcp_ ? explain_refusal(result) : finish(std::move(result));
  }
  try {
    if (protocol::hello::decode(result.connection->get_private_data()).upgrade != clear_hello_.upgrade)
      throw failure(status::authentication_failed, "the listener has accepted without TLS, so it has no credentials");
  } catch (const failure& cause) {
    return on_failure(cause);
  }
  link_ =
      make_owned<tls_link>(engine_, std::move(result.connection), static_cast<tls_link::owner&>(*this), server_name_);
}

// A server without credentials may listen only on the other provider. It rejects this request with the reason.
void tls_dialer::explain_refusal(const dialer::dial_result& refusal) {
  const auto on_dialled = [this, text = refusal.error_text](dialer::dial_result result) {
    finish({nullptr, status::connection_refused, text, std::move(result.rejection_data)});
  };
  dialer_ = make_owned<dialer>(engine_, peer_, source_, make_token_rail_factory(engine_, clear_hello_), on_dialled,
                               engine_.get_connected_providers().front()->get_name());
}

void tls_dialer::on_message(std::string_view message) {
  if (state_ == state::awaiting_parameters) return on_parameters(message);
  if (state_ == state::awaiting_reply) return on_reply(message);
  protocol::throw_malformed("the server sent a message of {} bytes before the client's hello", message.size());
}

void tls_dialer::on_parameters(std::string_view message) {
  const tls_parameters server = tls_parameters::decode(message);
  security_ = {link_->get_records(), server.encrypts_data || security_.is_encrypted};
  const bool can_keep = may_keep_connection_ && server.keeps_connection;
  if (can_keep && prefers_link_ && security_.is_encrypted) return send_request();
  const std::string_view server_addresses = message.substr(tls_parameters::size);
  const std::string client_addresses = describe_addresses(link_->get_connection(), tls::session::side::client);
  const bool has_remote_access = !server.encrypts_data || !engine_.get_options().tls.encrypt_data;
  if (has_remote_access && server_addresses != client_addresses)
    return keep_translated_connection(can_keep, server_addresses, client_addresses);
  can_keep&& prefers_link_ ? send_request() : dial_rail(!server.encrypts_data);
}

// A relay could use the token of a second connection itself, and reach registered memory through that connection.
void tls_dialer::keep_translated_connection(bool can_keep, std::string_view server_addresses,
                                            const std::string& client_addresses) {
  const std::string text =
      format_text("the connection {} passes through a relay or a NAT (the server reports {}), so it must be encrypted",
                  client_addresses, quoted(server_addresses));
  if (!can_keep) throw failure(status::authentication_failed, text + "; set encrypt_data on both sides");
  if (!std::exchange(security_.is_encrypted, true)) engine_.log(log_level::warning, text);
  send_request();
}

void tls_dialer::dial_rail(bool binds_source) {
  state_ = state::connecting_rail;
  // A host name may have several servers. But another provider may reach this one at another of its addresses.
  const location server_address = prefers_tcp_ ? link_->get_connection().get_connection_info().remote : peer_;
  const auto make_endpoint = [this, binds_source](const ofi::provider& provider, const fi_info& route) {
    const std::string binding = binds_source ? make_source_binding(provider, find_source_host(route)) : std::string();
    const auto token = make_token_hello(clear_hello_, *security_.records, tls::session::side::client, binding);
    return make_token_rail_factory(engine_, token)(provider, route);
  };
  dialer_ = make_owned<dialer>(engine_, server_address, source_, make_endpoint,
                               std::bind_front(&tls_dialer::on_rail_dialled, this));
}

void tls_dialer::on_rail_dialled(dialer::dial_result result) {
  dialer_.reset();
  if (!result.connection) return finish(std::move(result));
  rail_connection_ = std::move(result.connection);
  rail_connection_->set_observer(*this);
  try {
    const auto acceptance = protocol::hello::decode(rail_connection_->get_private_data());
    const protocol::hello expected = make_token_hello({}, *security_.records, tls::session::side::server);
    if (acceptance.channel != expected.channel || acceptance.secret != expected.secret)
      throw failure(status::authentication_failed, "the rail was accepted by another server than the TLS handshake");
    send_request();
  } catch (const failure& cause) {
    on_failure(cause);
  } catch (const std::bad_alloc&) {
    on_failure({status::no_memory, "no memory is available for the hello"});
  }
}

void tls_dialer::send_request() {
  state_ = state::awaiting_reply;
  const protocol::hello request =
      make_hello_(rail_connection_ ? *rail_connection_ : link_->get_connection(), security_);
  link_->send_message(tls_parameters{security_.is_encrypted, !rail_connection_}.encode() + request.encode());
}

void tls_dialer::on_reply(std::string_view message) {
  if (protocol::hello::decode(message).type != protocol::hello::hello_type::accepted)
    return finish({nullptr, status::connection_refused, "the listener rejected the request", std::string(message)});
  owned<msg_rail> overflow_connection =
      needs_overflow_connection(security_, rail_connection_) ? link_->release_connection() : nullptr;
  msg_ep_ptr accepted = rail_connection_ ? std::move(rail_connection_) : msg_ep_ptr(link_->release_connection());
  accepted->set_private_data(std::string(message));
  finish({std::move(accepted)}, std::move(overflow_connection));
}

void tls_dialer::on_link_lost() {
  on_failure({status::connection_refused, "the server disconnected during the TLS handshake; see its log"});
}

void tls_dialer::close() noexcept {
  dialer_.reset();
  link_.reset();
  rail_connection_.reset();
}

void tls_dialer::finish(dialer::dial_result result, owned<msg_rail> overflow_connection) {
  close();
  std::exchange(on_done_, nullptr)(std::move(result), std::move(security_), std::move(overflow_connection));
}

}  // namespace weft::detail
