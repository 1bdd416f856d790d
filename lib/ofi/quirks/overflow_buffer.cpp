#include "ofi/quirks/overflow_buffer.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>

#include "base/text.hpp"

namespace weft::detail::rdm {
namespace {

constexpr auto max_overflow_size =
    static_cast<std::size_t>(std::min<std::uint64_t>(std::uint64_t{64} << 30U, SIZE_MAX / 16 + 1));
constexpr std::size_t min_overflow_size = std::size_t{16} << 20U;

}  // namespace

overflow_buffer::overflow_buffer() {
  for (std::size_t size = max_overflow_size; size >= min_overflow_size; size /= 4) {
    void* mapped = ::mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) continue;
    // Exclude the range from mlockall and from core dumps.
    ::munlock(mapped, size);
    ::madvise(mapped, size, MADV_DONTDUMP);
    if (::mprotect(mapped, size, PROT_READ | PROT_WRITE) == 0) {
      bytes_ = {static_cast<std::byte*>(mapped), size};
      return;
    }
    ::munmap(mapped, size);
  }
  throw failure(status::no_memory, "cannot reserve " + format_byte_count(min_overflow_size) + " of address space");
}

overflow_buffer::~overflow_buffer() { ::munmap(bytes_.data(), bytes_.size()); }

void overflow_buffer::clear() noexcept { ::madvise(bytes_.data(), bytes_.size(), MADV_DONTNEED); }

}  // namespace weft::detail::rdm
