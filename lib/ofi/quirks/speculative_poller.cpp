#include "ofi/quirks/speculative_poller.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "ofi/quirks/provider_imports.hpp"

namespace weft::detail::ofi {
namespace {

[[gnu::tls_model("initial-exec")]] constinit thread_local speculative_poller* current_poller = nullptr;

// Counts the provider's calls of `epoll_ctl`. It removes a socket before it frees the endpoint, so the pointer in an
// event is valid until this changes. The fabric's lock orders the calls that concern a queue with its polls.
constinit std::atomic<std::uint64_t> current_epoll_generation{0};

}  // namespace

void speculative_poller::install_wrappers() noexcept {
  [[maybe_unused]] static const bool is_installed =
      wrap_provider_import("epoll_ctl", &modify_epoll_set) && wrap_provider_import("epoll_wait", &wait_for_events);
}

int speculative_poller::wait_for_events(int epoll_fd, epoll_event* events, int max_count, int timeout_ms) {
  if (!current_poller || timeout_ms != 0) return ::epoll_wait(epoll_fd, events, max_count, timeout_ms);
  return current_poller->predict_or_wait(epoll_fd, events, max_count);
}

int speculative_poller::modify_epoll_set(int epoll_fd, int operation, int fd, epoll_event* event) noexcept {
  current_epoll_generation.fetch_add(1, std::memory_order_relaxed);
  return ::epoll_ctl(epoll_fd, operation, fd, event);
}

void speculative_poller::begin_poll() noexcept { current_poller = this; }

void speculative_poller::end_poll(bool has_completions) noexcept {
  current_poller = nullptr;
  if (!std::exchange(has_kernel_event_, false)) return;
  // An event without a completion is part of a long transfer, whose reads would delay the other sockets.
  hit_count_ = has_completions ? std::min(hit_count_ + 1, min_hit_count) : 0;
}

int speculative_poller::predict_or_wait(int epoll_fd, epoll_event* events, int max_count) noexcept {
  const std::uint64_t generation = current_epoll_generation.load(std::memory_order_relaxed);
  if (generation != epoll_generation_ || epoll_fd != epoll_fd_) {
    epoll_generation_ = generation;
    epoll_fd_ = epoll_fd;
    reset_prediction();
  }
  if (hit_count_ == min_hit_count && speculation_count_ < max_consecutive_speculations) {
    ++speculation_count_;
    *events = {.events = EPOLLIN, .data = {.u64 = event_data_}};
    return 1;
  }

  speculation_count_ = 0;
  const int count = ::epoll_wait(epoll_fd, events, max_count, 0);
  if (count <= 0) return count;
  has_kernel_event_ = count == 1 && events->events == EPOLLIN;
  if (!has_kernel_event_ || events->data.u64 != event_data_) reset_prediction();
  event_data_ = events->data.u64;
  return count;
}

}  // namespace weft::detail::ofi
