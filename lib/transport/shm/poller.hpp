#pragma once

#include <unordered_map>

#include "base/descriptor.hpp"
#include "engine/engine.hpp"
#include "transport/message_queue.hpp"

namespace weft::detail::shm {

/// Presents all of a fabric's links to the engine as one queue. It polls the links that are awake, and waits for all
/// their sockets on one descriptor, so that sleeping links cost no CPU time.
class poller final : private wait_source {
 public:
  class socket_observer {
   public:
    /// May be called spuriously.
    virtual void on_readable() = 0;

   protected:
    ~socket_observer() = default;
  };

  class link : public list_hook<link> {
   public:
    /// Does a bounded amount of work. Returns false if there was none.
    virtual bool poll() = 0;
    /// The part of `poll` that handles a new record in `incoming_messages_`. Returns whether it was a message.
    virtual bool receive_message() = 0;
    /// Requests a wake-up through the socket. Returns false if work arrived in the meantime.
    virtual bool try_sleep() = 0;

   protected:
    ~link() = default;

    const message_reader* incoming_messages_ = nullptr;

   private:
    friend poller;
    bool is_used_ = false;  // Since the last idle check.
  };

  /// Throws `failure`, as does `watch`.
  explicit poller(engine& owner);

  void watch(const detail::descriptor& socket, socket_observer& observer);
  void unwatch(const detail::descriptor& socket) noexcept;
  /// As `unwatch`, for a socket inherited through `fork`: it stays in the epoll set, which the parent shares.
  void remove_observer(const detail::descriptor& socket) noexcept { sockets_.observers.erase(socket.get()); }

  /// Polls `polled_link` until an idle check finds it unused.
  void wake(link& polled_link) noexcept {
    polled_link.is_used_ = true;
    if (polled_link.is_linked()) [[likely]] {
      return keep_active();
    }
    awake_links_.append(polled_link);
    wait_source::wake();
  }

  /// Makes the next poll call `link::poll`, even if it finds messages.
  void request_full_poll() noexcept { message_only_polls_left_ = 0; }

  /// Incremented by each poll; never zero.
  [[nodiscard]] std::uint64_t get_poll_count() const noexcept { return poll_count_; }
  [[nodiscard]] port_totals& get_port() noexcept { return port_; }

 private:
  /// Polled only when its descriptor is readable, because each poll is a system call.
  class socket_set final : public wait_source {
   public:
    explicit socket_set(engine& owner);

    detail::descriptor epoll;
    /// By descriptor. An event holds no pointer, because after `fork` it may have been registered by another process.
    std::unordered_map<int, socket_observer*> observers;

   private:
    bool read() override;
  };

  bool read() override;
  bool try_sleep() override;
  // A limit on the number of polls alone would multiply a slow handler's delay of the rings.
  void on_poll_interval() noexcept override { request_full_poll(); }
  [[nodiscard]] inline link* find_only_new_record() const noexcept;
  inline bool poll_links();
  [[gnu::noinline]] bool poll_fully();
  void suspend_idle_links();
  static void suspend_link(link& polled_link);

  socket_set sockets_;
  list<link, link> awake_links_;
  std::uint64_t poll_count_ = 1;
  std::size_t link_polls_ = 0;  // Since the clock was last read.
  int message_only_polls_left_ = 0;
  clock::time_point last_idle_check_;
  port_totals port_;
};

/// The provider name and port name that a link reports.
inline constexpr const char* provider_name = "shm";

}  // namespace weft::detail::shm
