#pragma once

#include <weft/detail/core/reactor.hpp>

#include <rdma/fabric.h>

#include <cstdint>
#include <memory>

#include "base/list.hpp"
#include "engine/coarse_clock.hpp"
#include "engine/scheduling.hpp"

namespace weft::detail {

/// The engine's view of a completion or event queue: active and being polled, or sleeping.
///
/// It sleeps on its descriptor where possible. If it has none, or the descriptor keeps signalling without entries (as
/// on tcp for a message with no posted receive), it is polled on a timer with exponential back-off.
///
/// It is active while `is_linked`. A successful `try_sleep` unlinks it, and either arms `watch_` or sets
/// `backoff_timer_`. Both of those call `wake`, which makes it active again.
class wait_source : public list_hook<wait_source> {
 public:
  /// Work that a provider does during polls without producing an entry.
  class background_work {
   public:
    /// Whether another poll would advance that work.
    virtual bool has_pending_work() = 0;
    /// The queue has started to return entries, so `has_pending_work` may not be called for a long time.
    virtual void on_busy() = 0;

   protected:
    ~background_work() = default;
  };

  virtual ~wait_source();

  /// Schedules a poll. Required after each call into the provider, which need not signal the descriptor.
  void wake() noexcept {
    needs_poll_ = was_used_ = true;
    if (!is_linked()) active_list_.append(*this);
  }

  /// As `wake`, when traffic is expected. A queue without a descriptor is then polled for `spin_duration`, and its
  /// back-off restarts.
  void expect_traffic(clock::time_point now = clock::now()) noexcept {
    constexpr std::chrono::microseconds spin_duration{100};
    backoff_ = {};
    expects_traffic_ = true;
    spin_deadline_ = now + spin_duration;
    wake();
  }

  /// Also wakes `other` when this descriptor signals: it signals for the traffic of both, and may do so first.
  void set_linked_source(wait_source& other) noexcept {
    linked_source_ = &other;
    other.linking_source_ = this;
  }

  /// `work`, if not null, is queried before the queue sleeps, unless the queue has just returned data.
  void set_background_work(background_work* work) noexcept { background_work_ = work; }

  /// The provider's wait descriptor, or -1.
  [[nodiscard]] int get_descriptor() const noexcept { return fd_; }
  [[nodiscard]] std::uint64_t get_wakeup_count() const noexcept { return wakeups_; }

 protected:
  enum class source_kind { data, events };

  wait_source(engine& owner, source_kind kind);
  /// Without a wait object, the queue is polled on a timer.
  void set_wait_object(fid_fabric& fabric, fid& queue);
  /// For a descriptor that is readable whenever an entry is available.
  void set_wait_object(int fd) noexcept { fd_ = fd; }
  /// Stops calling `fi_trywait`, in which rxm would dereference a closed endpoint.
  void disable_trywait() noexcept { queue_ = nullptr; }
  /// Allows for empty polls becoming slower, by at most `factor`.
  void scale_min_poll_duration(double factor) noexcept;

  /// As `wake`, for a source that is active.
  void keep_active() noexcept {
    WEFT_ASSERT(is_linked());
    needs_poll_ = was_used_ = true;
  }

  /// Reads and dispatches a batch. Returns whether it made progress.
  virtual bool read() = 0;
  /// Returns false if another poll is required first.
  virtual bool try_sleep();
  /// Called periodically on a data queue that is in use, at the start of a pass.
  virtual void on_poll_interval() noexcept {}

  engine& engine_;
  bool has_slow_polls_ = false;  ///< Whether any poll may be slow, because it serves many endpoints.
  int signal_fd_ = -1;           ///< The provider's wake-up signal, if it has been removed from the wait descriptor.

 private:
  friend engine;

  /// Returns whether there was progress: entries, or a poll so long that the provider must have moved data.
  bool poll(coarse_clock& time) {
    WEFT_ASSERT(is_linked());
    needs_poll_ = false;
    if (!read()) return infer_progress(time);
    if (has_slow_polls_) [[unlikely]] {
      time.refresh();
    } else {
      time.step();
    }
    was_used_ = true;
    if (productive_polls_ < unwatch_threshold) [[unlikely]] {
      on_productive_poll();
    }
    return true;
  }
  [[gnu::noinline]] bool infer_progress(coarse_clock& time);

  void on_readable() noexcept;
  [[gnu::noinline]] void on_productive_poll();
  void remove_watch() noexcept;
  void poll_on_timer();

  static constexpr unsigned unwatch_threshold = 32;

  source_kind kind_;
  list<wait_source, wait_source>& active_list_;
  watch_id id_;
  fid_fabric* fabric_ = nullptr;
  fid* queue_ = nullptr;
  wait_source* linked_source_ = nullptr;
  wait_source* linking_source_ = nullptr;  // The source whose descriptor also signals for this one's traffic.
  background_work* background_work_ = nullptr;
  int fd_ = -1;

  std::unique_ptr<reactor::watch> watch_;
  bool is_armed_ = false;
  bool expects_traffic_ = false;
  bool needs_poll_ = false;
  bool was_used_ = false;  // Since the last `suspend_idle_queues`.
  clock::time_point last_used_;
  clock::time_point spin_deadline_;
  unsigned productive_polls_ = 0;  // Polls that returned entries since it last slept.

  clock::duration min_poll_duration_ = std::chrono::milliseconds(1);
  unsigned spurious_wakeups_ = 0;  // Recent attempts to sleep with no progress between them.
  clock::duration backoff_{};
  timer backoff_timer_;
  std::uint64_t wakeups_ = 0;
};

}  // namespace weft::detail
