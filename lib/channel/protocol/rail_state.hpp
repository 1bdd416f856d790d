#pragma once

#include "channel/protocol/session_host.hpp"
#include "transport/rail.hpp"

namespace weft::detail::protocol {

/// Receive credit on one rail: a packet is sent only if the peer has announced a receive for it.
///
/// Announcements travel in packets, which need credit too. So only a packet that announces a new receive may use the
/// last credit, and the peer can then always respond. All counts are modulo 65,536.
class receive_credit_counter {
 public:
  receive_credit_counter() = default;
  receive_credit_counter(std::uint8_t local_receive_count, std::uint8_t peer_receive_count) noexcept
      : is_enabled_(local_receive_count > 0 && peer_receive_count > 0),
        send_credit_(is_enabled_ ? peer_receive_count : unlimited_credit),
        allowed_(peer_receive_count),
        announced_(local_receive_count) {}

  [[nodiscard]] bool is_enabled() const noexcept { return is_enabled_; }

  [[nodiscard]] bool has_spare_credit() const noexcept { return send_credit_ > 1; }
  [[nodiscard]] bool may_send(std::uint16_t posted) const noexcept {
    return has_spare_credit() || (send_credit_ == 1 && posted != announced_);
  }

  /// Whether at most half of the posted receives have been announced.
  [[nodiscard]] bool is_announcement_due(std::uint16_t posted) const noexcept {
    return get_distance(arrived_, announced_) <= get_distance(announced_, posted) && posted != announced_;
  }

  void on_sent(std::uint16_t posted) noexcept {
    --send_credit_;
    announced_ = posted;
  }

  /// Returns the credit that `on_sent` has taken, for a packet that uses no receive.
  void refund_credit() noexcept { ++send_credit_; }

  /// Throws `failure`.
  void on_arrival(const receive_credit& credit) {
    if (credit.backlog != receive_credit::overflow_marker && arrived_++ == announced_)
      throw failure(status::credit_overrun, "the peer sent a packet without receive credit");
    if (!try_accept_credit(credit)) {
      throw_malformed("posted receive count {} is below the previous {}, or grants more than {} receives",
                      credit.posted, allowed_, max_receives);
    }
  }
  /// As `on_arrival`, if the packet is valid and needs no announcement. Otherwise returns false with no effect.
  [[gnu::always_inline]] bool try_accept_arrival(const receive_credit& credit, std::uint16_t posted) noexcept {
    // The announced receives that are unused, minus those that are not announced.
    const auto surplus = static_cast<std::int16_t>(2 * announced_ - arrived_ - posted);
    if (surplus <= 1 || !try_accept_credit(credit)) return false;
    ++arrived_;
    return true;
  }

 private:
  static constexpr unsigned max_receives = 4096;
  static constexpr std::uint64_t unlimited_credit = ~std::uint64_t{0};

  static unsigned get_distance(std::uint16_t earlier, std::uint16_t later) noexcept {
    return static_cast<std::uint16_t>(later - earlier);
  }

  [[gnu::always_inline]] bool try_accept_credit(const receive_credit& credit) noexcept {
    const std::uint64_t total_credit = send_credit_ + get_distance(allowed_, credit.posted);
    if (total_credit > max_receives) return false;
    send_credit_ = total_credit;
    allowed_ = credit.posted;
    return true;
  }

  bool is_enabled_ = false;
  std::uint64_t send_credit_ = unlimited_credit;  // The peer's announced receives that are still unused.
  std::uint16_t allowed_ = 0;
  std::uint16_t arrived_ = 0;
  std::uint16_t announced_ = 0;
};

/// A session's state for one rail.
struct rail_state {
  [[nodiscard]] bool may_send() const noexcept {
    return transport.can_send() && credit_counter.may_send(transport.get_receives_posted());
  }

  rail_id id;
  rail& transport;
  traffic_stats& stats;
  receive_credit_counter credit_counter;
  bool is_confirmed;  ///< Whether the peer is known to have attached the rail.
  time_point last_receive_time;
  time_point last_heartbeat_time;
  std::size_t planned_receives = 0;  ///< Zero selects the rail's minimum.
  bool packs_extents = false;        ///< Bulk rail only: whether both ends accept packed accesses.
};

}  // namespace weft::detail::protocol
