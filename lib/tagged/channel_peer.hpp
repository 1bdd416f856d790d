#pragma once

#include "tagged/channel_link.hpp"
#include "tagged/dial_pacer.hpp"
#include "tagged/name_socket.hpp"
#include "tagged/protocol/peer_session.hpp"

namespace weft::detail::tagged {

class introduced_endpoint;

/// A peer of an `introduced_endpoint`. It dials while it needs a link.
class channel_peer final : public peer_entry, public peer_session, public dial_pacer::entry {
 public:
  channel_peer(introduced_endpoint& parent, const peer_handle& handle);

  [[nodiscard]] channel_link* get_channel() const noexcept { return static_cast<channel_link*>(get_link()); }

  void submit(transfer& op) override;
  void on_removed() override { leave(); }
  [[nodiscard]] bool is_idle() const override { return !get_link() && !needs_link(); }

  /// Returns false if the peer already has another TLS identity.
  bool try_bind(const std::string& name);
  [[nodiscard]] std::string describe_identity_change(const std::string& actual, const std::string& expected) const;

  std::string local_host;  ///< Of the link. A peer has one link to each address of a wildcard endpoint.
  bool is_behind_nat = false;
  bool is_own_client = false;  ///< The accepting end of a link to this endpoint itself, which reports no events.

 private:
  void start_dial() override;
  void dial_address(const location& target);
  void probe_dial();
  void on_rail(connected_rail new_rail, const protocol::hello& reply);
  void on_unreachable(status cause, const std::string& text);
  void warn_if_waiting();

  void on_waiting() override;
  void on_opened() override;
  void on_disconnected() override;
  void on_change(peer_change change) override;

  introduced_endpoint& parent_;
  protocol::hello hello_;
  std::optional<name_socket> query_socket_;
  owned<rail_dialer> dialer_;
  unsigned unanswered_probe_count_ = 0;
  std::string dial_error_;
  clock::time_point dial_time_;
  clock::duration dial_delay_{};
  bool has_redialled_ = false;
  bool has_warned_ = false;
  timer dial_timer_;
  timer dial_probe_timer_;
  timer absence_timer_;
  timer warning_timer_;
};

}  // namespace weft::detail::tagged
