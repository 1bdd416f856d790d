#pragma once

#include "base/bytes.hpp"
#include "base/mapped_pages.hpp"
#include "base/memory_file.hpp"

namespace weft::detail::shm {

/// A read-only mapping of a peer's pool. It keeps no descriptor, and no access to it can raise a signal.
class pool_mapping {
 public:
  // The limits of the process, for all peers together.
  static constexpr std::uint64_t max_count = 16'384;
  static constexpr std::uint64_t max_total_size = std::uint64_t{1} << 40U;

  /// Throws `failure`: `malformed_frame` if `file` is not a pool, and otherwise the limit or shortage.
  pool_mapping(const descriptor& file, std::size_t max_unallocated_size);

  [[nodiscard]] const_segment get_bytes() const noexcept { return pages_.get_bytes(); }
  /// Reading a page that the peer has not allocated allocates it, and charges it to this process.
  [[nodiscard]] std::size_t get_unallocated_size() const noexcept { return unallocated_size_; }

 private:
  /// One mapping's share of the limits of the process.
  class quota_reservation {
   public:
    explicit quota_reservation(std::size_t size);
    quota_reservation(const quota_reservation&) = delete;
    quota_reservation& operator=(const quota_reservation&) = delete;
    ~quota_reservation() { release(); }

   private:
    void release() const noexcept;
    std::size_t size_;
  };

  pool_mapping(const descriptor& file, memory_file_status file_status);

  std::size_t unallocated_size_;
  quota_reservation reservation_;
  mapped_pages pages_;
};

}  // namespace weft::detail::shm
