#pragma once

#include <weft/detail/core/status.hpp>

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <utility>

namespace weft::detail {

/// Owns a file descriptor, or none.
class descriptor {
 public:
  descriptor() = default;
  /// A negative `fd`, as a failed system call returns, means no descriptor.
  explicit descriptor(int fd) noexcept : fd_(fd) {}
  descriptor(descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  descriptor& operator=(descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~descriptor() {
    if (fd_ >= 0) ::close(fd_);
  }

  explicit operator bool() const noexcept { return fd_ >= 0; }
  [[nodiscard]] int get() const noexcept { return fd_; }
  int release() noexcept { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

/// Whether the peer of `socket` has closed or reset the connection, even if data is still unread.
inline bool has_hung_up(int socket) noexcept {
  pollfd request{.fd = socket, .events = POLLRDHUP};
  return ::poll(&request, 1, 0) > 0;
}

/// The exception for a system call that has just failed: `context`, followed by the description of `errno`.
inline failure make_system_failure(const char* context) {
  const status cause{errno};
  return {cause, std::string(context) + ": " + describe(cause)};
}

}  // namespace weft::detail
