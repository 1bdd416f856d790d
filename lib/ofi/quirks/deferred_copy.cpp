#include "ofi/quirks/deferred_copy.hpp"

#include <array>

#include "base/assert.hpp"

namespace weft::detail::ofi {
namespace {

[[gnu::tls_model("initial-exec")]] constinit thread_local deferred_copy* pending_copy = nullptr;

bool ends_with_segment(const iovec& buffer, segment suffix) noexcept {
  return buffer.iov_len >= suffix.size() &&
         static_cast<std::byte*>(buffer.iov_base) + (buffer.iov_len - suffix.size()) == suffix.data();
}

}  // namespace

deferred_copy::deferred_copy(const_segment source, segment destination) noexcept
    : source_(source), destination_(destination) {
  WEFT_ASSERT(!pending_copy && source.size() == destination.size());
  pending_copy = this;
}

std::size_t deferred_copy::finish() noexcept {
  if (pending_copy == this) {
    pending_copy = nullptr;
    std::memcpy(destination_.data() + sent_size_, source_.data() + sent_size_, source_.size() - sent_size_);
  }
  return sent_size_;
}

void deferred_copy::finish_pending() noexcept {
  if (pending_copy) pending_copy->finish();
}

ssize_t deferred_copy::send_message(int socket, const msghdr& message, int flags) noexcept {
  // The provider passes its header, and then the posted buffer. With `MSG_ZEROCOPY`, the kernel would retain `source_`.
  if (!pending_copy || message.msg_iovlen != 2 || (flags & MSG_ZEROCOPY) != 0 ||
      !ends_with_segment(message.msg_iov[1], pending_copy->destination_)) {
    finish_pending();
    return ::sendmsg(socket, &message, flags);
  }
  const const_segment source = pending_copy->source_;
  std::array buffers{message.msg_iov[0], iovec{message.msg_iov[1].iov_base, message.msg_iov[1].iov_len - source.size()},
                     iovec{const_cast<std::byte*>(source.data()), source.size()}};
  msghdr substitute = message;
  substitute.msg_iov = buffers.data();
  substitute.msg_iovlen = buffers.size();
  const ssize_t result = ::sendmsg(socket, &substitute, flags);
  const std::size_t prefix_size = buffers[0].iov_len + buffers[1].iov_len;
  if (std::cmp_greater(result, prefix_size)) pending_copy->sent_size_ = static_cast<std::size_t>(result) - prefix_size;
  finish_pending();
  return result;
}

}  // namespace weft::detail::ofi
