// Passing a file descriptor on a Unix socket. Neither function blocks.

#pragma once

#include "base/bytes.hpp"
#include "base/descriptor.hpp"

namespace weft::detail::shm {

/// Throws `failure`.
void send_with_descriptor(const descriptor& socket, const_segment bytes, const descriptor& file);

/// Returns the same as `recv`. `file` is empty if no descriptor came with the bytes, or if the process has none free.
ssize_t receive_with_descriptor(const descriptor& socket, segment bytes, descriptor& file) noexcept;

}  // namespace weft::detail::shm
