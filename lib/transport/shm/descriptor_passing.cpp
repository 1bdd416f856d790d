#include "transport/shm/descriptor_passing.hpp"

#include <sys/socket.h>

#include <array>

namespace weft::detail::shm {
namespace {

struct descriptor_message {
  iovec data;
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(int))> control{};
  // The control length excludes the padding, in which the kernel would store a second descriptor.
  msghdr header{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

void send_with_descriptor(const descriptor& socket, const_segment bytes, const descriptor& file) {
  descriptor_message message{.data = {const_cast<std::byte*>(bytes.data()), bytes.size()}};
  cmsghdr* const control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_len = CMSG_LEN(sizeof(int));
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  const int fd = file.get();
  std::memcpy(CMSG_DATA(control), &fd, sizeof fd);
  if (::sendmsg(socket.get(), &message.header, MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
    throw make_system_failure("cannot pass a descriptor");
}

ssize_t receive_with_descriptor(const descriptor& socket, segment bytes, descriptor& file) noexcept {
  descriptor_message message{.data = {bytes.data(), bytes.size()}};
  const ssize_t count = ::recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  int fd = -1;
  if (const cmsghdr* control = count < 0 ? nullptr : CMSG_FIRSTHDR(&message.header);
      control && control->cmsg_type == SCM_RIGHTS && control->cmsg_len == CMSG_LEN(sizeof fd)) {
    std::memcpy(&fd, CMSG_DATA(control), sizeof fd);
  }
  file = descriptor(fd);
  return count;
}

}  // namespace weft::detail::shm
