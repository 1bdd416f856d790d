#include "transport/shm/mapping.hpp"

#include <sys/resource.h>

#include "base/kernel_file.hpp"
#include "base/memory_file.hpp"

namespace weft::detail::shm {

void check_address_space(bool is_required, std::size_t size) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return;
  std::uint64_t page_count = 0;
  kernel_file("/proc/self/statm").get_stream() >> page_count;
  const std::uint64_t used_size = page_count * static_cast<std::uint64_t>(::getpagesize());
  constexpr std::uint64_t mebibyte = std::uint64_t{1} << 20U;
  const std::uint64_t reserved_size =
      is_required ? 32 * mebibyte : std::max<std::uint64_t>(256 * mebibyte, limit.rlim_cur / 2);
  if (used_size + size + reserved_size <= limit.rlim_cur) return;
  throw failure(
      status::no_memory,
      format_text("this process uses {} of its {} of address space (ulimit -v), and {} must stay free",
                  format_byte_count(used_size), format_byte_count(limit.rlim_cur), format_byte_count(reserved_size)));
}

descriptor make_link_file() {
  descriptor file = create_memory_file("weft-channel", layout::size);
  seal_memory_file(file);
  return file;
}

mapped_pages map_link_file(const descriptor& file) {
  if (const auto file_status = query_sealed_file(file); !file_status || file_status->size != layout::size) {
    throw failure(status::malformed_frame,
                  "the server's memory is not a sealed memfd of " + format_byte_count(layout::size));
  }
  mapped_pages memory(file, layout::size);
  // With a huge page, all rings of an idle channel would stay resident.
  ::madvise(memory.get_bytes().data(), layout::size, MADV_NOHUGEPAGE);
  return memory;
}

void discard_pages(segment memory) noexcept { ::madvise(memory.data(), memory.size(), MADV_REMOVE); }

}  // namespace weft::detail::shm
