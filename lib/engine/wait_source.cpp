#include "engine/wait_source.hpp"

#include <poll.h>
#include <rdma/fi_eq.h>

#include <algorithm>

#include "engine/engine.hpp"

namespace weft::detail {
namespace {

using namespace std::chrono_literals;

constexpr unsigned max_spurious_wakeups = 64;
constexpr clock::duration min_backoff = 50us;
constexpr clock::duration max_backoff = 16ms;
constexpr clock::duration max_backoff_expecting_traffic = 1ms;

bool is_readable(int fd) noexcept {
  pollfd request{.fd = fd, .events = POLLIN};
  return ::poll(&request, 1, 0) != 0;
}

}  // namespace

wait_source::wait_source(engine& owner, source_kind kind)
    : engine_(owner),
      kind_(kind),
      active_list_(kind == source_kind::data ? owner.active_completion_queues_ : owner.active_event_queues_),
      id_(watch_id{++owner.last_source_id_}),
      backoff_timer_(owner, [this] { wake(); }) {
  owner.sources_.emplace(id_, this);
  has_slow_polls_ = kind == source_kind::events;
  wake();
}

wait_source::~wait_source() { engine_.sources_.erase(id_); }

void wait_source::set_wait_object(fid_fabric& fabric, fid& queue) {
  int fd = -1;
  if (fi_control(&queue, FI_GETWAIT, &fd) != 0) return;
  fd_ = fd;
  fabric_ = &fabric;
  queue_ = &queue;
}

void wait_source::scale_min_poll_duration(double factor) noexcept {
  min_poll_duration_ = std::min<clock::duration>(std::chrono::ceil<clock::duration>(min_poll_duration_ * factor), 1ms);
}

void wait_source::on_productive_poll() {
  if (background_work_ && productive_polls_ == 0) background_work_->on_busy();
  spurious_wakeups_ = 0;
  backoff_ = {};
  if (++productive_polls_ < unwatch_threshold) return;
  // Each epoll set that watches a busy queue adds cost to every packet, even if no thread is blocked on it.
  remove_watch();
  if (linking_source_) linking_source_->remove_watch();
}

// The source stays active until `try_sleep` creates a new watch.
void wait_source::remove_watch() noexcept {
  watch_.reset();
  is_armed_ = false;
  if (!is_linked()) wake();
}

void wait_source::on_readable() noexcept {
  is_armed_ = false;
  ++wakeups_;
  wake();
  if (linked_source_) linked_source_->wake();
}

// A provider that serves remote access or fills a long receive reports no entry. Only the poll's duration shows it.
bool wait_source::infer_progress(coarse_clock& time) {
  const bool is_timed = time.is_exact();
  const auto start = time.now();
  const auto duration = time.refresh() - start;
  if (!is_timed) return false;
  min_poll_duration_ = std::min(min_poll_duration_, duration);
  if (kind_ == source_kind::events || duration < 3 * min_poll_duration_ + 2us) return false;
  // One slow poll is weak evidence: the first after a back-off runs on cold caches.
  spurious_wakeups_ -= std::min(spurious_wakeups_, 3U);
  if (spurious_wakeups_ > 0 || (!queue_ && !expects_traffic_)) return false;
  if (productive_polls_ < unwatch_threshold) on_productive_poll();
  return was_used_ = true;
}

bool wait_source::try_sleep() {
  const bool had_completions = std::exchange(productive_polls_, 0) > 0 && kind_ == source_kind::data;
  if (background_work_ && !had_completions && background_work_->has_pending_work()) {
    spurious_wakeups_ = 0;
    backoff_ = {};
    needs_poll_ = true;
    return false;
  }
  if (fd_ >= 0 && !watch_) watch_ = engine_.get_reactor().make_watch(fd_, id_);
  if (!watch_) {
    needs_poll_ = expects_traffic_ && clock::now() < spin_deadline_;
    if (needs_poll_) return false;
    poll_on_timer();
    return true;
  }
  // `fi_trywait` resets the signal and then polls. If that starts a write that fills the socket, only the signal
  // requests the next poll, which adds POLLOUT to the wait descriptor.
  const bool can_block =
      !queue_ || (fi_trywait(fabric_, &queue_, 1) == 0 && (signal_fd_ < 0 || !is_readable(signal_fd_)));
  if (++spurious_wakeups_ > max_spurious_wakeups) {
    if (!can_block || is_readable(fd_)) {
      spurious_wakeups_ = max_spurious_wakeups;
      poll_on_timer();
      return true;
    }
    spurious_wakeups_ = 0;
    backoff_ = {};
  }
  if (!can_block) {
    needs_poll_ = true;
    return false;
  }
  if (!std::exchange(is_armed_, true)) watch_->arm();
  backoff_timer_.cancel();
  unlink();
  return true;
}

void wait_source::poll_on_timer() {
  backoff_ = std::clamp(backoff_ + backoff_ / 2, min_backoff, max_backoff);
  if (backoff_ > max_backoff_expecting_traffic) expects_traffic_ = false;
  backoff_timer_.expire_after(backoff_);
  unlink();
}

}  // namespace weft::detail
