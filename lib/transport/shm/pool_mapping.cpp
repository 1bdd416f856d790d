#include "transport/shm/pool_mapping.hpp"

#include <fcntl.h>

#include <atomic>

#include "base/format.hpp"
#include "transport/shm/mapping.hpp"

namespace weft::detail::shm {
namespace {

constinit std::atomic<std::uint64_t> mapped_pool_count{0};
constinit std::atomic<std::uint64_t> mapped_pool_bytes{0};

std::size_t count_unallocated_bytes(memory_file_status file_status) noexcept {
  return file_status.size - std::min(file_status.size, file_status.allocated_size);
}

memory_file_status validate_pool_file(const descriptor& file, std::size_t max_unallocated_size) {
  // The write seal also keeps the peer from deallocating pages.
  const auto file_status = query_sealed_file(file, F_SEAL_FUTURE_WRITE);
  if (!file_status || file_status->size == 0)
    throw failure(status::malformed_frame, "the peer's pool is empty, or is not a sealed memfd");
  if (const std::size_t size = count_unallocated_bytes(*file_status); size > max_unallocated_size) {
    throw failure(status::no_memory, format_text("{} of the pool have never been written, which exceeds limit {}",
                                                 format_byte_count(size), format_byte_count(max_unallocated_size)));
  }
  check_address_space(false, file_status->size);
  return *file_status;
}

}  // namespace

pool_mapping::quota_reservation::quota_reservation(std::size_t size) : size_(size) {
  const std::uint64_t count = ++mapped_pool_count;
  const std::uint64_t total_size = mapped_pool_bytes += size;
  if (count <= max_count && total_size <= max_total_size) return;
  release();
  throw failure(status::no_memory,
                format_text("this process would map {} pools of {} in total, which exceeds limit {} or {}", count,
                            format_byte_count(total_size), max_count, format_byte_count(max_total_size)));
}

void pool_mapping::quota_reservation::release() const noexcept {
  --mapped_pool_count;
  mapped_pool_bytes -= size_;
}

pool_mapping::pool_mapping(const descriptor& file, std::size_t max_unallocated_size)
    : pool_mapping(file, validate_pool_file(file, max_unallocated_size)) {}

pool_mapping::pool_mapping(const descriptor& file, memory_file_status file_status)
    : unallocated_size_(count_unallocated_bytes(file_status)),
      reservation_(file_status.size),
      pages_(file, file_status.size, PROT_READ) {
  // Another process's data does not belong in this one's core dump.
  ::madvise(pages_.get_bytes().data(), file_status.size, MADV_DONTDUMP);
}

}  // namespace weft::detail::shm
