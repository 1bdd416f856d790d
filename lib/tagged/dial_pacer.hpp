#pragma once

#include "engine/engine.hpp"

namespace weft::detail::tagged {

/// Orders an endpoint's first dials to its peers.
///
/// In an all-to-all exchange both sides of each pair would dial, and one channel would be closed again. So in a burst
/// only the side with priority dials at once. The other waits until few of its dials are in progress, or until the
/// waiting peers have stopped connecting by themselves.
class dial_pacer {
 public:
  class entry : public list_hook<entry> {
   public:
    virtual void start_dial() = 0;

   protected:
    ~entry() = default;

   private:
    friend dial_pacer;
    bool is_waiting_ = false;  // Valid while it is linked.
  };

  explicit dial_pacer(engine& owner) : engine_(owner), timer_(owner, [this] { on_tick(); }) {}

  void submit(entry& peer, bool has_priority) {
    if (!timer_.is_set()) timer_.expire_after(tick_period);
    peer.is_waiting_ = true;
    waiting_.push_back(peer);
    if (has_priority || !is_window_full()) start(peer);
  }

  /// The peer has a link, or its dial has failed.
  void remove(entry& peer) noexcept {
    if (!peer.is_linked()) return;
    if (peer.is_waiting_) idle_tick_count_ = 0;
    peer.unlink();
    if (!waiting_.empty()) engine_.defer_throttled(start_task_);
  }

  void close() noexcept {
    timer_.cancel();
    start_task_.cancel();
  }

 private:
  static constexpr std::size_t window = 4;
  // The timeout is counted in ticks, which mostly excludes the time in which this process is not scheduled.
  static constexpr clock::duration tick_period = std::chrono::milliseconds(50);
  static constexpr unsigned max_idle_ticks = 4;

  [[nodiscard]] bool is_window_full() const noexcept {
    std::size_t count = 0;
    for (auto next = active_.begin(); next != active_.end() && count < window; ++next) ++count;
    return count == window;
  }

  void start(entry& peer) {
    peer.is_waiting_ = false;
    active_.push_back(peer);
    peer.start_dial();
  }

  void fill_window() {
    while (!waiting_.empty() && !is_window_full()) start(waiting_.first());
  }

  void on_tick() {
    if (!waiting_.empty() && ++idle_tick_count_ < max_idle_ticks) return timer_.expire_after(tick_period);
    while (!waiting_.empty()) start(waiting_.first());
    // A peer that is not running its event loop would otherwise stay in the window.
    active_.clear();
    idle_tick_count_ = 0;
  }

  engine& engine_;
  list<entry, entry> active_;
  list<entry, entry> waiting_;
  unsigned idle_tick_count_ = 0;  // Since a waiting peer last connected.
  timer timer_;
  task start_task_{[this] { fill_window(); }};
};

}  // namespace weft::detail::tagged
