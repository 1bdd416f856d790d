#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "channel/rails.hpp"
#include "channel/shm_upgrade.hpp"
#include "channel/tls_dialer.hpp"
#include "transport/msg/dialer.hpp"

namespace weft::detail {

/// Opens a client's rail to each server address, and reopens it whenever it is lost.
class rail_dialer {
 public:
  using rail_handler = std::function<void(connected_rail, const protocol::hello& reply)>;
  /// Called if every address fails before the first rail opens.
  using failure_handler = std::function<void(status, const std::string& text)>;

  /// `host_name` is the name from which the caller has resolved `peers`, if any. A server's certificate must have it.
  rail_dialer(engine& io_engine, const std::vector<location>& peers, const std::optional<location>& source,
              const protocol::hello& local_hello, rail_handler on_rail, failure_handler on_unreachable,
              const std::string& host_name = {});

  void set_rail_handler(rail_handler on_rail) noexcept { on_rail_ = std::move(on_rail); }

  void close() noexcept;
  [[nodiscard]] engine& get_engine() const noexcept { return engine_; }

  void schedule_redial(protocol::rail_id lost_rail);

  /// Adds a path to an address that the server has advertised, if a local interface is in its subnet.
  void add_advertised_address(std::string_view host);

  /// The TCP socket of the first path's handshake, or -1.
  [[nodiscard]] int get_socket() const noexcept {
    const msg_ep* const endpoint = paths_.front()->get_endpoint();
    return endpoint ? endpoint->get_socket() : -1;
  }

 private:
  struct path {
    path(rail_dialer& parent, std::size_t index, location peer, std::optional<location> source);

    [[nodiscard]] bool is_dialling() const noexcept { return attempt || tls_attempt; }
    [[nodiscard]] const msg_ep* get_endpoint() const noexcept;
    void end_attempt() noexcept;

    std::size_t index;
    location peer;
    std::optional<location> source;
    protocol::rail_id rail = protocol::rail_id::none;
    owned<dialer> attempt;
    owned<tls_dialer> tls_attempt;        // In place of `attempt`, if the fabric has credentials.
    rail_security security;               // The result of `tls_attempt`.
    owned<msg_rail> overflow_connection;  // Likewise.
    std::string server_name;              // What the server's certificate must have.
    owned<rdm::rdm_rail> rdm_handshake;   // Set during the RDM handshake, after `attempt` has connected.
    timer retry_timer;                    // The timeout of `attempt`, or the delay before the next one.
    unsigned failure_count = 0;
    bool is_unverified = false;  // Advertised by the server, and not connected yet.
  };

  void dial_path(path& rail_path);
  [[nodiscard]] protocol::hello make_hello(protocol::hello base_hello, const std::optional<ofi::socket_address>& peer,
                                           const rail_security& security);
  void on_timer(path& rail_path);
  void on_dialled(path& rail_path, dialer::dial_result result);
  void upgrade_to_rdm(path& rail_path, msg_ep_ptr bootstrap_connection, const protocol::hello& reply);
  void on_opened(path& rail_path, connected_rail new_rail, const protocol::hello& reply);
  void validate_server_id(const protocol::hello& reply) const;
  [[nodiscard]] protocol::hello validate_reply(const dialer::dial_result& result) const;
  void on_failure(path& rail_path, const failure& cause);

  engine& engine_;
  rail_handler on_rail_;
  failure_handler on_unreachable_;
  protocol::hello hello_;
  std::optional<shm_upgrade_request> shm_upgrade_;  // Only for the first rail of a channel with one address.
  std::vector<std::unique_ptr<path>> paths_;
  std::uint32_t serial_ = 0;
  std::optional<std::uint64_t> server_channel_id_;  // Set once a rail has been accepted.
  std::vector<location> connected_addresses_;
  std::string server_name_;  // For new paths, if not empty. Advertised addresses belong to the first rail's server.
  std::size_t remaining_advertisements_ = 0;
  status error_ = status::ok;
  bool is_encrypted_ = false;  // Whether an open rail is encrypted, so that all must be.
  std::vector<std::string> error_texts_;
};

}  // namespace weft::detail
