// shm, 1.17 to 2.6, and tcp;ofi_rxm before 1.18: a message that is longer than its receive never completes, or breaks
// the connection. No upstream report is known.

#pragma once

#include <weft/detail/core/operation.hpp>

namespace weft::detail::rdm {

/// Address space appended to the buffers of every receive, for a provider that mishandles truncation. It uses physical
/// memory only between the arrival of an oversized message and `clear`.
class overflow_buffer {
 public:
  /// Throws `failure`.
  overflow_buffer();
  overflow_buffer(const overflow_buffer&) = delete;
  overflow_buffer& operator=(const overflow_buffer&) = delete;
  ~overflow_buffer();

  [[nodiscard]] segment get_bytes() const noexcept { return bytes_; }
  void clear() noexcept;

 private:
  segment bytes_;
};

}  // namespace weft::detail::rdm
