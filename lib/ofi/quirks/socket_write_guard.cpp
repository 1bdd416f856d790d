#include "ofi/quirks/socket_write_guard.hpp"

#include <sys/socket.h>

#include <cerrno>

#include "ofi/quirks/deferred_copy.hpp"
#include "ofi/quirks/provider_imports.hpp"
#include "ofi/quirks/tcp_socket_info.hpp"

namespace weft::detail::ofi {
namespace {

// The peer receives the bytes written so far and then end-of-file, so both providers fail the connection.
[[gnu::cold, gnu::noinline]] void shut_down_after_fault(int socket) noexcept {
  if (errno != EFAULT) return;
  if (get_tcp_socket_info(socket)) ::shutdown(socket, SHUT_RDWR);
  errno = EFAULT;
}

ssize_t send_guarded(int socket, const void* data, std::size_t size, int flags) {
  deferred_copy::finish_pending();
  const ssize_t result = ::send(socket, data, size, flags);
  if (result < 0) shut_down_after_fault(socket);
  return result;
}

ssize_t sendmsg_guarded(int socket, const msghdr* message, int flags) {
  const ssize_t result = deferred_copy::send_message(socket, *message, flags);
  if (result < 0) shut_down_after_fault(socket);
  return result;
}

}  // namespace

bool guard_socket_writes() noexcept {
  static const bool is_installed =
      wrap_provider_import("send", &send_guarded) && wrap_provider_import("sendmsg", &sendmsg_guarded);
  return is_installed;
}

}  // namespace weft::detail::ofi
