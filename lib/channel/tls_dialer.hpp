#pragma once

#include <functional>
#include <optional>
#include <string>

#include "channel/tls_link.hpp"
#include "transport/msg/dialer.hpp"

namespace weft::detail {

/// Like `dialer`, for a main rail with credentials: authenticates over TCP, connects on the fabric's provider unless
/// the TCP connection can be the rail, and exchanges the hellos inside TLS.
class tls_dialer final : private tls_link::owner, private msg_ep::observer {
 public:
  /// Returns this side's hello for the rail's connection. Throws `failure`.
  using hello_factory = std::function<protocol::hello(const msg_ep& connection, const rail_security&)>;
  /// The result has the server's hello as its private data or rejection data. The last argument is the rail's overflow
  /// connection, if it has one. It may destroy the dialer.
  using callback = std::function<void(dialer::dial_result, rail_security, owned<msg_rail>)>;

  /// Of `base_hello`, the secret is not sent in the clear. `encrypts_data` replaces the fabric's option.
  tls_dialer(engine& io_engine, location peer, const std::optional<location>& source, std::string server_name,
             bool encrypts_data, protocol::hello base_hello, hello_factory make_hello, callback on_done);

  void close() noexcept;
  [[nodiscard]] engine& get_engine() const noexcept { return engine_; }
  /// The endpoint of the step in progress, or null.
  [[nodiscard]] const msg_ep* get_endpoint() const noexcept;

 private:
  enum class state { authenticating, awaiting_parameters, connecting_rail, awaiting_reply };

  void dial_link();
  [[nodiscard]] bool is_retry_requested(const dialer::dial_result& result) const;
  void on_link_dialled(dialer::dial_result result);
  void explain_refusal(const dialer::dial_result& refusal);
  void on_parameters(std::string_view message);
  void keep_translated_connection(bool can_keep, std::string_view server_addresses,
                                  const std::string& client_addresses);
  void dial_rail(bool binds_source);
  void on_rail_dialled(dialer::dial_result result);
  void send_request();
  void on_reply(std::string_view message);
  void finish(dialer::dial_result result, owned<msg_rail> overflow_connection = nullptr);

  void on_authenticated() override { state_ = state::awaiting_parameters; }
  void on_message(std::string_view message) override;
  void on_failure(const failure& cause) override { finish({nullptr, cause.get_code(), cause.what()}); }
  void on_link_lost() override;
  void on_disconnected(msg_ep& /*endpoint*/, status /*cause*/) override { on_link_lost(); }

  engine& engine_;
  location peer_;
  std::optional<location> source_;
  std::optional<location> link_source_;
  std::string server_name_;
  protocol::hello clear_hello_;
  hello_factory make_hello_;
  callback on_done_;
  const bool prefers_tcp_;   // Whether the authentication provider is the fabric's first.
  const bool prefers_link_;  // Whether the link's connection should become the rail.
  const bool may_keep_connection_;

  state state_ = state::authenticating;
  owned<dialer> dialer_;
  owned<tls_link> link_;
  msg_ep_ptr rail_connection_;  // Null if the link's connection becomes the rail.
  rail_security security_;
};

}  // namespace weft::detail
