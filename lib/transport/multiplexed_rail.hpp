#pragma once

#include <memory>

#include "base/ring_buffer.hpp"
#include "transport/copying_link.hpp"
#include "transport/rail_wrapper.hpp"

namespace weft::detail {

/// Adds copying bulk rails to a main rail that has no remote access, such as a `tls_rail`, so that a channel can stripe
/// over it. Each of their messages follows a heartbeat in a packet of that rail, and so shares its receive credit.
class multiplexed_rail final : public rail_wrapper<copying_link> {
 public:
  /// Supplies the heartbeats: headers that start with eight zero bytes, as no other packet does.
  class header_source {
   public:
    virtual ~header_source() = default;
    [[nodiscard]] virtual std::size_t get_header_size() const noexcept = 0;
    /// Whether the peer has a receive for another packet.
    [[nodiscard]] virtual bool has_credit() const noexcept = 0;
    /// Uses one credit. About `backlog` further packets are waiting.
    virtual void write_header(std::byte* destination, std::size_t backlog) noexcept = 0;
  };

  /// The type of the message that opens a bulk rail. The other types are those of `copy_access`.
  static constexpr std::uint8_t open_type = 0;
  static constexpr std::size_t max_pending_requests = 32;

  /// Takes ownership of `inner`, whose packets have at most `packet_size` bytes.
  multiplexed_rail(engine& io_engine, rail& inner, std::size_t packet_size, std::unique_ptr<header_source> headers);

  /// Client only: opens a bulk rail on both sides, from the event loop. `number` must exceed all earlier ones.
  void open_bulk_rail(rail_number number) noexcept;

  void send(packet_ptr outgoing) override;
  void close() noexcept override;

 private:
  class packet_access final : public copy_access {
   public:
    packet_access(multiplexed_rail& parent, std::size_t max_message_size) noexcept;

    std::byte* reserve(bool is_reply, std::size_t size) override;
    void commit(bool is_reply, std::size_t size) override;

   private:
    multiplexed_rail& parent_;
    packet_ptr outgoing_;
  };

  void on_packet(rail& source, packet& received, bool may_retain) override;
  void on_ready(rail& source) override;
  void on_lost(rail& source, status cause) override;

  void queue_access(rail_number number, rma_transfer& op) override;
  void on_bulk_closed(const copying_rail& bulk) noexcept override;

  void on_access_packet(packet& received, bool may_retain);
  void send_open_message();
  void attach_bulk_rail();
  [[nodiscard]] bool can_send_access() const noexcept;
  [[nodiscard]] bool has_unsent_accesses() const noexcept;
  /// Sends at most one message. Returns whether it has.
  bool send_next_access();
  void send_accesses();
  void share_capacity(const auto& notify_observer);
  void run_guarded(const auto& step);

  std::unique_ptr<header_source> headers_;
  const std::size_t header_size_;
  packet_access access_;
  ring_buffer<packet_ptr> requests_;  // Received, and waiting until their replies can be sent.
  rail_number latest_number_ = rail_number::main;
  bool is_open_due_ = false;
  bool is_access_turn_ = false;  // Whether the latest packet was the observer's.
  bool is_reply_turn_ = false;   // Whether the latest message was a request.
  bool is_closing_ = false;
  task open_task_;
};

}  // namespace weft::detail
