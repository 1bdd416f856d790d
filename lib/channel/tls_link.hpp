// What the two sides of a rail's TLS handshake share. docs/protocol.md specifies the exchange.

#pragma once

#include <deque>
#include <memory>
#include <string>

#include "channel/rails.hpp"
#include "tls/request_tag.hpp"
#include "tls/session.hpp"
#include "transport/handshake_priority.hpp"

namespace weft::detail {

/// Each side's first message inside TLS. The client's hello, or the server's `describe_addresses`, follows it in the
/// same message.
struct tls_parameters {
  static constexpr std::size_t size = 2;

  bool encrypts_data = true;
  /// From a server: whether the handshake's connection may become the rail. From a client: whether it does.
  bool keeps_connection = false;

  [[nodiscard]] std::string encode() const {
    return {static_cast<char>(encrypts_data), static_cast<char>(keeps_connection)};
  }
  /// Ignores the bytes after the first `size`. Throws `failure`.
  static tls_parameters decode(std::string_view message);
};

/// The upgrade field that announces the fabric's kind of credentials, or `none`.
protocol::hello::transport_upgrade get_credentials_kind(const engine& io_engine) noexcept;

/// Reads the files of the fabric's credentials again, and returns the configuration for a new connection.
std::shared_ptr<const tls::context> reload_credentials(engine& io_engine);

/// The `host_id` of a handshake's request that the listener does not ask the client to repeat.
inline constexpr std::uint16_t second_attempt_id = 1;

/// What the tag in the `secret` of a handshake's connection request covers.
inline tls::request_nonce get_request_nonce(const protocol::hello& clear_hello) noexcept {
  return {clear_hello.channel, std::to_underlying(clear_hello.rail)};
}

/// Creates the connection for a handshake, with the private data `clear_hello`, on the authentication provider.
msg_ep::factory make_tls_link_factory(engine& io_engine, const protocol::hello& clear_hello, bool may_become_rail);

/// The addresses of a handshake's connection. The two sides get different texts if a relay or a NAT is between them.
std::string describe_addresses(const msg_ep& connection, tls::session::side local_side);

/// Identifies where a second connection comes from. A token that is derived with it is invalid from anywhere else.
std::string make_source_binding(const ofi::provider& provider, const std::string& client_host);

/// The private data with which `sender` proves that a second connection belongs to the handshake of `records`.
protocol::hello make_token_hello(protocol::hello base_hello, const tls::session& records, tls::session::side sender,
                                 std::string_view binding = {});

/// Creates that second connection, which becomes the rail.
msg_ep::factory make_token_rail_factory(engine& io_engine, const protocol::hello& token_hello);

/// Runs a TLS handshake in the packets of a connection, and then carries short encrypted messages.
class tls_link final : private rail::observer {
 public:
  /// Called from the event loop. A callback may close the link. A `failure` that it throws goes to `on_failure`.
  class owner {
   public:
    virtual void on_authenticated() = 0;
    virtual void on_message(std::string_view message) = 0;
    /// No further message arrives. The connection stays open, so that the peer can read the reason.
    virtual void on_failure(const failure& cause) = 0;
    virtual void on_link_lost() = 0;

   protected:
    ~owner() = default;
  };

  /// `connection` must come from `make_tls_link_factory`. Only a client has a `server_name`.
  tls_link(engine& io_engine, msg_ep_ptr connection, owner& link_owner, std::optional<std::string> server_name,
           handshake_priority priority = handshake_priority::high);

  void send_message(std::string_view message);
  /// Discards later packets. Required before a rail on another connection shares the records: otherwise a packet that
  /// is diverted from that rail to the link would be decrypted here, and the rail would not detect its loss.
  void stop_receiving() noexcept;
  /// Ends the link, and returns its connection. Call it from `on_message`, or after `stop_receiving`.
  owned<msg_rail> release_connection() noexcept;

  [[nodiscard]] const msg_ep& get_connection() const noexcept { return *connection_; }
  /// Valid from `on_authenticated` on.
  [[nodiscard]] const std::shared_ptr<tls::session>& get_records() const noexcept { return records_; }

  void close() noexcept;
  [[nodiscard]] engine& get_engine() const noexcept { return engine_; }

 private:
  void on_packet(rail& source, packet& received, bool may_retain) override;
  void on_ready(rail& /*source*/) override {}
  void on_transferred(rail& /*source*/, transfer& /*op*/) override {}
  void on_lost(rail& source, status cause) override;
  void on_closed(rail& /*source*/) override {}

  void schedule_input();
  void process_input();
  void process_packet(segment bytes);
  void send_handshake_output();
  void fail(const failure& cause);

  engine& engine_;
  owned<msg_rail> connection_;  // Null once the link has ended.
  owner& owner_;
  std::optional<std::string> server_name_;
  std::shared_ptr<tls::session> records_;  // Created on first use, so that a silent client costs little.
  std::deque<std::string> input_;
  std::size_t packet_count_ = 0;
  handshake_priority priority_;
  bool is_receiving_ = true;
  task input_task_{[this] { process_input(); }};
};

}  // namespace weft::detail
