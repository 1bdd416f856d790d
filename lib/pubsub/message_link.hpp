#pragma once

#include "channel/protocol_link.hpp"
#include "pubsub/protocol/outbound_session.hpp"

namespace weft::detail::pubsub {

/// A channel's connection that sends one message at a time, and receives each message into a shared block. Every
/// member requires the fabric's lock.
class message_link : public protocol_link {
 public:
  /// Throws `failure` if a timeout is out of range.
  static channel_options make_channel_options(std::chrono::milliseconds peer_timeout,
                                              std::chrono::milliseconds rail_timeout, std::size_t max_message_size);

  message_link(engine& owner_engine, const protocol::negotiated_parameters& parameters);

  /// Sends messages from `prepare_next_message` until there is none, or one has to wait.
  void flush() noexcept;
  /// Closes the channel. A message that is still waiting is not sent. `on_lost` follows from the event loop.
  void close() noexcept;
  void fail_out_of_memory() noexcept { get_session().fail(status::no_memory, "out of memory for a publication"); }
  [[nodiscard]] block_cache& get_blocks() const noexcept { return *blocks_; }

 protected:
  virtual bool prepare_next_message(outgoing_message& message) = 0;
  /// If false, messages stay in the channel until `schedule_processing`.
  virtual bool has_receive_space() { return true; }

  // These callbacks run from the event loop, never inside a call to the link.
  /// May throw `failure`, which closes the link.
  virtual void on_message(shared_bytes owner, const_segment message) = 0;
  /// Called after the other callbacks and a flush. The link may have ended.
  virtual void on_progress() = 0;

  /// Sends `outgoing_` if that needs no wait, and clears it. Requires `is_writable`.
  bool try_send_outgoing();
  [[nodiscard]] bool is_writable() const noexcept { return !is_sending_ && !is_lost(); }
  /// Null unless the channel is on shared memory.
  [[nodiscard]] shm::pool_exchange* find_pool_exchange() noexcept;

 private:
  friend protocol_link;

  void complete(operation& op, status result) override;
  // Every destination is a block that the link has allocated.
  bool check_destination(std::span<const segment> /*buffers*/, std::size_t /*size*/) override { return true; }
  void process_events() final;

  // For `receive_messages`. `receive_` first waits for the size of a message, and then for its bytes.
  bool can_receive() { return !is_closed_ && has_receive_space(); }
  void take_message(std::size_t size);
  void wait_for_message();
  void on_receive_completed();
  void receive_incoming(receive_operation::receive_mode mode);
  void allocate_incoming(std::size_t size);

  // These come first, to use the tail padding of `protocol_link`.
  bool is_sending_ = false;  // Whether `send_` is pending, or has failed.
  bool is_closed_ = false;

  std::shared_ptr<block_cache> blocks_;
  shared_bytes incoming_owner_;
  segment incoming_;
  transfer send_;

 protected:
  outgoing_message outgoing_;
};

}  // namespace weft::detail::pubsub
