// The tcp provider cannot release the buffer of a send unless its connection is closed, so a main rail posts only
// weft's own packets. But the provider usually writes a packet to its socket before `fi_send` returns. During that
// call, the wrapper of `sendmsg` (socket_write_guard.hpp) can substitute the caller's buffer for the end of the packet.
// Only the bytes that the socket does not accept are then copied.

#pragma once

#include <sys/socket.h>

#include "base/bytes.hpp"

namespace weft::detail::ofi {

/// A copy from `source` to `destination`, the end of a message that this thread posts before it calls `finish`. The
/// provider must read `destination` during that post only through the wrappers.
class deferred_copy {
 public:
  deferred_copy(const_segment source, segment destination) noexcept;
  deferred_copy(const deferred_copy&) = delete;
  deferred_copy& operator=(const deferred_copy&) = delete;
  ~deferred_copy() { finish(); }

  /// Copies the bytes that the socket has not accepted, and returns the number that it has.
  std::size_t finish() noexcept;

  // For the wrappers. Each finishes this thread's pending copy, if there is one.
  static ssize_t send_message(int socket, const msghdr& message, int flags) noexcept;
  static void finish_pending() noexcept;

 private:
  const_segment source_;
  segment destination_;
  std::size_t sent_size_ = 0;
};

}  // namespace weft::detail::ofi
