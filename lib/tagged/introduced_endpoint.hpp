#pragma once

#include <deque>
#include <limits>

#include "tagged/channel_peer.hpp"

namespace weft::detail::tagged {

/// An endpoint with introductions: a listener, a channel for each peer that is opened on demand, and the tag matcher.
/// introduced_endpoint_address.cpp has its listener and its addresses.
class introduced_endpoint final : public endpoint,
                                  public std::enable_shared_from_this<introduced_endpoint>,
                                  private channel_link::owner {
 public:
  introduced_endpoint(std::shared_ptr<engine> io_engine, const rdm_options& options);

  /// Throws `failure`.
  void open(const std::optional<location>& address);
  void send(tagged_transfer& op) override;
  void receive(tagged_transfer& op) override;
  void await_event(event_operation& op) override;
  void cancel(operation_id id, cancel_mode mode) override;
  void cancel_all() override;
  void close() noexcept override;
  traffic_stats stats() override;
  std::string get_peer_identity(const peer_handle& peer) override;
  fid_ep* native_handle() override { return nullptr; }

 private:
  friend channel_peer;
  static constexpr std::uint32_t event_slot = std::numeric_limits<std::uint32_t>::max();

  // The zone of a link-local address has a meaning only on its own host.
  static std::string strip_zone(const std::string& host) { return host.substr(0, host.find('%')); }
  static location identify_client(const location& remote, const location& claimed);
  void check_name(const location& address) const;
  [[nodiscard]] location select_default_address(bool prefers_loopback) const;
  [[nodiscard]] std::optional<location> get_source_address() const;
  location resolve_peer(const location& address) override;
  /// Replaces the listener. Call it without the lock.
  void listen(const location& address);
  bool try_move(const location& address);
  std::shared_ptr<listener_core> exchange_listener(std::shared_ptr<listener_core> listener);

  std::unique_ptr<peer_entry> make_peer(peer_handle handle) override;
  std::shared_ptr<channel_link> make_link(const protocol::negotiated_parameters& parameters);
  [[nodiscard]] bool has_excess_orphans() const noexcept;
  peer_session* find_client(channel_link& link, incarnation client, std::string_view address) override;
  peer_session* reject_client(const std::string& reason);
  void on_link_established(channel_link& link) override;
  void on_link_closed(channel_link& link) override;

  inline bool try_send_short(const tagged_transfer& op);
  void start_receive(tagged_transfer& op) override;
  void cancel_receives(const peer_handle& sender) override;
  void add_event(const peer_handle& peer, peer_change change);
  void deliver_events();
  // A channel registers the memory when its peer first uses the grant.
  rma_address register_grant(const persistent_memory& memory) override { return {0, std::to_underlying(memory.grant)}; }
  void on_close() noexcept override;

  const channel_options channel_options_;
  session_context context_{*this, incarnation_, options_.receive_window, counters_};
  std::shared_ptr<listener_core> listener_;
  location listen_address_;
  std::optional<name_socket> name_socket_;
  dial_pacer pacer_{*engine_};
  std::set<std::shared_ptr<channel_link>> links_;
  std::deque<std::pair<peer_handle, peer_change>> events_;
  list<operation> event_waits_;
};

}  // namespace weft::detail::tagged
