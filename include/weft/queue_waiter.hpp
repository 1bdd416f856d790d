#pragma once

#include <weft/detail/core/foreign_queue.hpp>
#include <weft/error.hpp>

#include <boost/asio/any_io_executor.hpp>
#include <boost/asio/append.hpp>
#include <boost/asio/deferred.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>

#include <unistd.h>

#include <concepts>
#include <utility>

namespace weft {

/// Lets an `io_context` wait on a completion or event queue of your own libfabric code. The waiter needs no `fabric`.
///
/// Read the queue until it returns `-FI_EAGAIN`, wait, and read again. The queue must have been opened with `wait_obj =
/// FI_WAIT_FD`, and must stay open as long as waits are started.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: unsafe. `async_wait` calls `fi_trywait` on the calling thread, which the
/// queue's threading model must allow.
class queue_waiter {
 public:
  using executor_type = boost::asio::any_io_executor;

  /// Watches a queue, which is a `fid_cq*` or a `fid_eq*`.
  /// @throws setup_error The code is one of these:
  /// - `operation_not_supported`: the queue has no descriptor.
  /// - `invalid_argument`: a pointer is null.
  /// @warning Do not pass an event queue that has no wait object. weft cannot reject it, because some providers crash
  /// when queried for the wait object.
  template <class Queue>
    requires std::constructible_from<detail::foreign_queue, fid_fabric*, Queue*>
  queue_waiter(const executor_type& executor, fid_fabric* fabric, Queue* queue)
      : executor_(executor), queue_(fabric, queue), descriptor_(executor) {
    detail::invoke_or_throw([&] { assign_descriptor(); });
  }

  /// Watches a queue, which is a `fid_cq*` or a `fid_eq*`.
  /// @param[out] ec On a failure, the waiter is closed, and `ec` is one of these:
  /// - `operation_not_supported`: the queue has no descriptor.
  /// - `invalid_argument`: a pointer is null.
  /// @warning Do not pass an event queue that has no wait object. weft cannot reject it, because some providers crash
  /// when queried for the wait object.
  template <class Queue>
    requires std::constructible_from<detail::foreign_queue, fid_fabric*, Queue*>
  queue_waiter(const executor_type& executor, fid_fabric* fabric, Queue* queue, error_code& ec)
      : executor_(executor), queue_(fabric, queue), descriptor_(executor) {
    detail::invoke_or_set_error(ec, [&] { assign_descriptor(); });
  }

  [[nodiscard]] executor_type get_executor() const noexcept { return executor_; }
  [[nodiscard]] bool is_open() const { return descriptor_.is_open(); }

  /// Completes pending waits with `operation_aborted`.
  void cancel() {
    if (is_open()) descriptor_.cancel();
  }

  /// Closes the waiter. Pending waits complete with `operation_aborted`, and later ones fail with `bad_descriptor`. The
  /// queue itself stays open.
  void close() noexcept {
    error_code ignored;
    descriptor_.close(ignored);
  }

  /// Waits until the queue may have entries, or the provider needs a read to make progress.
  ///
  /// @par Completion signature
  /// `void(error_code)`. After a success, the queue may still be empty.
  /// @par Errors
  /// - `operation_aborted`: the wait was cancelled, or the waiter was closed meanwhile.
  /// - `bad_descriptor`: the waiter was already closed.
  /// - Any other code: `fi_trywait` failed with that error.
  /// @par Cancellation
  /// All cancellation types work. No entry is lost.
  template <class Token = boost::asio::deferred_t>
  auto async_wait(Token&& token = {}) {
    return boost::asio::async_initiate<Token, void(error_code)>(initiation{this}, token);
  }

 private:
  struct initiation {
    using executor_type = queue_waiter::executor_type;
    [[nodiscard]] executor_type get_executor() const noexcept { return self->get_executor(); }

    template <class Handler>
    void operator()(Handler&& handler) const {
      using detail::status;
      const status wait_status = self->is_open() ? self->queue_.try_wait() : status::bad_descriptor;
      if (wait_status == status::ok) {
        return self->descriptor_.async_wait(boost::asio::posix::descriptor_base::wait_read,
                                            std::forward<Handler>(handler));
      }
      const error_code ec =
          detail::to_error_code(wait_status == detail::foreign_queue::try_again ? status::ok : wait_status);
      boost::asio::post(get_executor(), boost::asio::append(std::forward<Handler>(handler), ec));
    }

    queue_waiter* self;
  };

  // Asio closes the descriptor that it is assigned, so assign a duplicate.
  void assign_descriptor() {
    const int duplicate_fd = queue_.duplicate_descriptor();
    error_code ec;
    if (descriptor_.assign(duplicate_fd, ec); !ec) return;
    ::close(duplicate_fd);
    throw detail::failure(detail::status{ec.value()}, "cannot watch the queue's descriptor: " + ec.message());
  }

  executor_type executor_;
  detail::foreign_queue queue_;
  boost::asio::posix::stream_descriptor descriptor_;
};

}  // namespace weft
