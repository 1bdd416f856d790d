#pragma once

#include "engine/owned.hpp"
#include "transport/msg/msg_rail.hpp"
#include "transport/overflow_protocol.hpp"
#include "transport/rail_wrapper.hpp"

namespace weft::detail {

/// Replaces the overflow queue of a rail on a NIC with a TCP connection, as specified in docs/protocol.md. The kernel
/// delivers the packets without the help of this process, and no memory is registered for remote access.
///
/// Its own messages are not authenticated, so the packets must be TLS records, which detect any change of their order.
class overflow_rail final : public packet_only_rail {
 public:
  /// Takes ownership of `inner`, whose packets have at most `max_packet_size` bytes. Without a `connection`, it has no
  /// overflow queue. If `enable_overflow` does not precede `start`, the client closes `connection`. Otherwise
  /// its loss ends the rail.
  overflow_rail(engine& io_engine, rail& inner, std::size_t max_packet_size, owned<msg_rail> connection,
                bool is_client);

  void start(rail::observer& rail_observer) override;
  void send(packet_ptr outgoing) override;
  void enable_overflow() override { is_enabled_ = true; }
  bool reserve_overflow(std::size_t size) override;
  [[nodiscard]] bool has_sends_in_flight() const noexcept override;
  bool probe_host(std::chrono::milliseconds timeout) override;
  void close() noexcept override;

 private:
  void on_packet(rail& source, packet& received, bool may_retain) override;
  void on_ready(rail& source) override;
  void on_lost(rail& source, status cause) override;

  void on_message(const_segment message);
  void deliver_diverted_packets();
  void send_acknowledgement();
  void close_connection();
  void on_loss_timer();
  void run_guarded(const auto& step);

  owned<msg_rail> connection_;  // Null once it has closed.
  overflow_protocol protocol_;
  const bool is_client_;
  bool is_enabled_ = false;
  bool is_reserved_ = false;
  bool is_closing_ = false;
  timer loss_timer_;
};

}  // namespace weft::detail
