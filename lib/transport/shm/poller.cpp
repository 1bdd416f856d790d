#include "transport/shm/poller.hpp"

#include <sys/epoll.h>

#include <array>

namespace weft::detail::shm {
namespace {

constexpr int max_events = 32;
// The engine reads the clock after each empty poll, which costs as much as many link polls.
constexpr std::size_t link_polls_per_read = 64;
constexpr std::size_t link_polls_per_idle_check = 2048;
// While polls find messages, and the rings were idle, only the message queues are checked for this many polls.
constexpr int max_message_only_polls = 15;

// Without it, many loads of a polled cache line are in flight, and the peer's store to it flushes the pipeline.
void pause_spin_loop() noexcept {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

}  // namespace

poller::socket_set::socket_set(engine& owner)
    : wait_source(owner, source_kind::data), epoll(::epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll) throw make_system_failure("cannot create an epoll set");
  set_wait_object(epoll.get());
}

bool poller::socket_set::read() {
  std::array<epoll_event, max_events> events;
  const int count = std::max(::epoll_wait(epoll.get(), events.data(), max_events, 0), 0);
  for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(count))) {
    const int fd = event.data.fd;
    if (const auto found = observers.find(fd); found != observers.end()) found->second->on_readable();
  }
  try_sleep();
  return count > 0;
}

poller::poller(engine& owner) : wait_source(owner, source_kind::data), sockets_(owner) {
  owner.add_port([this] {
    port_stats stats{.provider = provider_name, .domain = provider_name, .wakeups = sockets_.get_wakeup_count()};
    port_.add_stats_to(stats);
    return stats;
  });
}

void poller::watch(const detail::descriptor& socket, socket_observer& observer) {
  epoll_event event{.events = EPOLLIN, .data = {.fd = socket.get()}};
  if (::epoll_ctl(sockets_.epoll.get(), EPOLL_CTL_ADD, socket.get(), &event) != 0) {
    throw make_system_failure("cannot add a socket to the epoll set");
  }
  sockets_.observers[socket.get()] = &observer;
}

// Closing the socket would not remove it from the epoll set if a child process has inherited it.
void poller::unwatch(const detail::descriptor& socket) noexcept {
  ::epoll_ctl(sockets_.epoll.get(), EPOLL_CTL_DEL, socket.get(), nullptr);
  remove_observer(socket);
}

// Returns null unless exactly one link has a new record.
[[gnu::always_inline]] inline poller::link* poller::find_only_new_record() const noexcept {
  link* found = nullptr;
  const bool has_several = awake_links_.contains_if([&] [[gnu::always_inline]] (link & polled_link) {
    return polled_link.incoming_messages_->has_new_record() && std::exchange(found, &polled_link);
  });
  return has_several ? nullptr : found;
}

[[gnu::always_inline]] inline bool poller::poll_links() {
  bool active = false;
  for (link& polled_link : awake_links_) {
    ++link_polls_;
    if (polled_link.poll()) active = polled_link.is_used_ = true;
  }
  return active;
}

bool poller::read() {
  ++poll_count_;
  link* const found = --message_only_polls_left_ < 0 ? nullptr : find_only_new_record();
  if (!found) return poll_fully();
  found->is_used_ = true;
  return found->receive_message() || poll_fully();
}

bool poller::poll_fully() {
  link_polls_ += max_message_only_polls;  // An estimate of those since the last call.
  message_only_polls_left_ = 0;
  if (link_polls_ >= link_polls_per_idle_check) suspend_idle_links();
  for (const std::size_t limit = link_polls_ + link_polls_per_read; link_polls_ < limit && !awake_links_.empty();) {
    message_only_polls_left_ = max_message_only_polls;
    if (poll_links()) return true;
    if (engine_.has_handlers_ready()) break;
    pause_spin_loop();
  }
  return false;
}

// Stops polling idle links, so that they add no latency to busy ones.
void poller::suspend_idle_links() {
  link_polls_ = 0;
  const auto now = clock::now();
  if (now - last_idle_check_ < engine_.get_idle_queue_timeout()) return;
  last_idle_check_ = now;
  for (link& polled_link : awake_links_) {
    if (!std::exchange(polled_link.is_used_, false)) suspend_link(polled_link);
  }
}

void poller::suspend_link(link& polled_link) {
  if (polled_link.try_sleep()) polled_link.unlink();
}

bool poller::try_sleep() {
  for (link& polled_link : awake_links_) suspend_link(polled_link);
  awake_links_.empty() ? unlink() : wait_source::wake();
  return awake_links_.empty();
}

}  // namespace weft::detail::shm
