#pragma once

#include "channel/connection.hpp"
#include "channel/receive_failure.hpp"

namespace weft::detail {

/// A channel's connection on which the library runs a protocol of its own. Its operations are internal: they never
/// enter the engine's ready list, and do not count as outstanding work. It owns itself until the connection has ended
/// and `on_lost` has been called. Every member requires the fabric's lock.
class protocol_link : public connection {
 public:
  protocol_link(engine& owner_engine, const protocol::negotiated_parameters& parameters)
      : connection(owner_engine, parameters), owner_engine_(owner_engine) {}

  /// Has `process_events` called from the event loop.
  void schedule_processing() noexcept { owner_engine_.defer(process_task_); }

 protected:
  // These callbacks run from the event loop, never inside a call to the link.
  /// Must call `receive_messages`, and last `release_if_finished`.
  virtual void process_events() = 0;
  /// Called once, after the last message. `cause` is `eof` or `aborted` after an orderly close.
  virtual void on_lost(status cause, const std::string& reason) = 0;

  void on_established() override;

  /// Receives messages until one has to wait, with these members of `receiver`, which may throw `failure` or
  /// `std::bad_alloc` to fail the connection:
  ///
  ///     bool can_receive()              If false, messages stay in the channel until `schedule_processing`.
  ///     void take_message(size)         Calls `copy_message` for a message that has arrived, and delivers it.
  ///     void wait_for_message()         Calls `start_receive`.
  ///     void on_receive_completed()     `receive_` has succeeded.
  template <class Receiver>
  [[gnu::always_inline]] void receive_messages(Receiver& receiver) {
    // A peer on shared memory can supply messages as fast as they are taken.
    constexpr std::size_t max_cost_per_call = std::size_t{1} << 20U;
    constexpr std::size_t step_cost = 1024;
    try {
      for (std::size_t cost = 0; !is_lost_ && receiver.can_receive(); cost += step_cost) {
        if (receive_state_ == receive_state::pending) return;
        if (cost >= max_cost_per_call) return owner_engine_.defer_throttled(process_task_);
        if (receive_state_ == receive_state::completed) {
          if (!finish_receive()) return;
          cost += receive_.transferred;
          receiver.on_receive_completed();
        } else if (const auto size = get_session().get_immediate_size()) {
          cost += *size;
          receiver.take_message(*size);
        } else {
          receiver.wait_for_message();
        }
      }
    } catch (...) {
      fail_connection(get_receive_failure());
    }
  }

  /// Takes the next message, whose size is that of `destination`. Throws `std::bad_alloc`.
  void copy_message(segment destination) {
    if (!get_session().try_receive({&destination, 1}, destination.size())) throw std::bad_alloc();
  }
  void start_receive(receive_operation::receive_mode mode) {
    receive_.mode = mode;
    receive_.is_in_progress = false;
    receive_state_ = receive_state::pending;
    get_session().receive(receive_);
  }

  /// Calls `on_lost`, unless that has been done.
  virtual void report_loss(status cause, const std::string& reason);
  [[nodiscard]] bool is_lost() const noexcept { return is_lost_; }
  /// Whether `release_if_finished` drops the self-reference.
  [[nodiscard]] bool is_finished() const noexcept { return has_ended_ && is_lost_; }
  /// Records the result of `op`, and returns whether it is `receive_`. For overrides of `complete`.
  bool record_result(operation& op, status result) noexcept {
    op.result = result;
    if (&op != &receive_) return false;
    receive_state_ = receive_state::completed;
    return true;
  }
  void release_if_finished() {
    if (is_finished()) release_self();
  }

  engine& owner_engine_;
  receive_operation receive_;

 private:
  enum class receive_state : std::uint8_t { idle, pending, completed };

  /// The connection is registered with the engine only until its session ends. This stays registered until `on_lost`
  /// has been called.
  struct shutdown_hook final : detail::closable {
    explicit shutdown_hook(protocol_link& owner) noexcept : owner(owner) {}
    void force_close() noexcept override;

    protocol_link& owner;
  };

  void on_ended(status cause, const std::string& text) final;
  /// Returns false if `receive_` has failed, which it has then reported.
  bool finish_receive() {
    receive_state_ = receive_state::idle;
    if (receive_.source) receive_.source->take_result(receive_);
    if (receive_.result == status::ok) return true;
    report_receive_error();
    return false;
  }
  [[gnu::cold]] void report_receive_error();
  [[gnu::cold]] void fail_connection(const failure& cause);
  [[gnu::cold]] void release_self();

  std::shared_ptr<connection> self_reference_;
  task process_task_{[this] { process_events(); }};
  shutdown_hook shutdown_hook_{*this};
  receive_state receive_state_ = receive_state::idle;
  bool is_lost_ = false;
  bool has_ended_ = false;
};

}  // namespace weft::detail
