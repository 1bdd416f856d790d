#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>

namespace weft::detail {

enum class watch_id : std::uint64_t {};

/// The engine's interface to an event loop. Waits never count as outstanding work: the engine reports that through
/// `work_started` and `work_finished`.
class reactor {
 public:
  /// A file descriptor that is registered with the event loop.
  class watch {
   public:
    virtual ~watch() = default;
    /// Requests one call of `fabric_core::on_readable`. Call only from an event loop callback.
    virtual void arm() = 0;
  };

  /// The event loop's state for one thread, which the engine checks after each handler.
  struct exception_source {
    /// Throws the exception, if any, that the event loop has caught during the current callback.
    void rethrow_pending_exception() const { rethrow_function(thread_state); }

    void (*rethrow_function)(void*);
    void* thread_state;
  };

  virtual ~reactor() = default;

  /// False if the event loop cannot watch descriptors. Only `post_pass` works then.
  [[nodiscard]] virtual bool is_usable() const noexcept = 0;

  /// Returns null if the process is out of descriptors. The caller retains ownership of `fd`.
  virtual std::unique_ptr<watch> make_watch(int fd, watch_id id) = 0;
  /// Requests one call of `fabric_core::on_timer` at `deadline`, replacing any earlier request. Call only from an event
  /// loop callback.
  virtual void set_timer(std::chrono::steady_clock::time_point deadline) = 0;
  /// Requests one call of `fabric_core::on_pass`.
  virtual void post_pass() = 0;
  /// Runs `function` in the event loop. As thread-safe as the event loop, so the library's own threads must not call
  /// it. Returns false if the event loop has been destroyed.
  virtual bool post(std::move_only_function<void()> function) = 0;

  /// The result is valid on the calling thread, until the current callback returns.
  [[nodiscard]] virtual exception_source get_exception_source() const noexcept = 0;

  /// Whether the calling thread is inside one of the event loop's handlers.
  [[nodiscard]] virtual bool is_running_in_this_thread() const noexcept = 0;

  virtual void work_started() noexcept = 0;
  virtual void work_finished() noexcept = 0;

  /// Releases all references to the event loop, which is being destroyed.
  virtual void detach() noexcept = 0;
};

}  // namespace weft::detail
