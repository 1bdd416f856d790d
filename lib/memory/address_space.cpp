#include "memory/address_space.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <limits>

#include "base/bytes.hpp"
#include "base/kernel_file.hpp"

namespace weft::detail {
namespace {

constexpr const char* maps_path = "/proc/self/maps";

struct memory_mapping {
  std::uintptr_t start = 0;
  std::uintptr_t end = 0;
  bool is_readable = false;
  bool is_writable = false;
  bool has_file = false;
};

constexpr std::uintptr_t max_address = std::numeric_limits<std::uintptr_t>::max();
constexpr memory_mapping no_mapping{max_address, max_address};
// Without /proc, only the last byte of a range can be checked.
constexpr memory_mapping unknown_mapping{0, max_address, true, true, true};

// The first fields of Linux 6.11's `procmap_query`, which older headers lack. The kernel accepts a prefix.
struct mapping_query {
  std::uint64_t size = sizeof(mapping_query);
  std::uint64_t query_flags = 0;
  std::uint64_t address = 0;
  std::uint64_t start = 0;
  std::uint64_t end = 0;
  std::uint64_t flags = 0;
  std::uint64_t page_size = 0;
  std::uint64_t file_offset = 0;
  std::uint64_t inode = 0;
};
using complete_mapping_query = std::array<std::byte, 104>;

// Returns nullopt if the kernel does not support the query.
std::optional<memory_mapping> query_mapping(const descriptor& maps, std::uintptr_t address) noexcept {
  if (!maps) return std::nullopt;
  mapping_query query{.address = address};
  if (::ioctl(maps.get(), _IOWR('f', 17, complete_mapping_query), &query) != 0)
    return errno == ENOENT ? std::optional(no_mapping) : std::nullopt;
  return memory_mapping{query.start, query.end, (query.flags & PROT_READ) != 0, (query.flags & PROT_WRITE) != 0,
                        query.inode != 0};
}

// The replacement for `query_mapping` on older kernels.
class maps_parser {
 public:
  /// Returns the first mapping that ends after `address`.
  memory_mapping find_mapping(std::uintptr_t address) {
    if (!file_ || address < last_end_) file_.emplace(maps_path);
    std::istream& lines = file_->get_stream();
    if (!lines) return unknown_mapping;
    std::uintptr_t start = 0;
    char separator = 0;
    std::string permissions;
    std::string unused_field;
    std::uint64_t inode = 0;
    while (lines >> std::hex >> start >> separator >> last_end_) {
      if (last_end_ > address) lines >> permissions >> unused_field >> unused_field >> std::dec >> inode;
      lines.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
      if (last_end_ > address)
        return {start, last_end_, permissions.contains('r'), permissions.contains('w'), inode != 0};
    }
    return no_mapping;
  }

 private:
  std::optional<kernel_file> file_;
  std::uintptr_t last_end_ = 0;
};

// Faults in a few MiB that are about to be used anyway, which is faster than parsing /proc/self/maps. A failure proves
// nothing: device memory, a seccomp filter and kernels before 5.14 cause one too.
bool try_populate(std::span<const segment> buffers, bool is_write) noexcept {
  constexpr std::size_t max_buffer_count = 16;
  std::size_t remaining_size = std::size_t{4} << 20U;
  const auto page_size = static_cast<std::uintptr_t>(::getpagesize());
  return buffers.size() <= max_buffer_count && std::ranges::all_of(buffers, [&](segment buffer) {
           if (buffer.size() > remaining_size) return false;
           remaining_size -= buffer.size();
           const std::size_t page_offset = reinterpret_cast<std::uintptr_t>(buffer.data()) % page_size;
           return buffer.empty() || ::madvise(buffer.data() - page_offset, page_offset + buffer.size(),
                                              is_write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) == 0;
         });
}

// Has the kernel read the word at `address`, and wake no thread. Every seccomp policy allows `futex`.
bool can_read_word(std::uintptr_t address) noexcept {
  std::uint32_t target = 0;
  return ::syscall(SYS_futex, address - address % sizeof target, FUTEX_CMP_REQUEUE_PRIVATE, 0, nullptr, &target, 0) >=
             0 ||
         errno != EFAULT;
}

// A file that is shorter than its mapping lacks the last pages, so one probe covers the mapping up to `end`.
std::optional<address_space::fault> probe_file_end(std::uintptr_t end) noexcept {
  if (end == 0 || can_read_word(end - 1)) return std::nullopt;
  return address_space::fault{end - 1, "is beyond the end of the mapped file, or its page cannot be read"};
}

descriptor open_queryable_maps() noexcept {
  descriptor maps(::open(maps_path, O_RDONLY | O_CLOEXEC));
  return query_mapping(maps, 0) ? std::move(maps) : descriptor();
}

std::pair<std::uintptr_t, std::uintptr_t> get_bounds(segment bytes) noexcept {
  const auto start = reinterpret_cast<std::uintptr_t>(bytes.data());
  return {start, start + bytes.size()};
}

}  // namespace

address_space::address_space() noexcept : maps_(open_queryable_maps()) {}

std::optional<address_space::fault> address_space::find_fault(std::span<const segment> buffers, bool is_write) {
  if (stamp_.is_inherited()) {
    maps_ = open_queryable_maps();  // The inherited descriptor describes the parent.
    stamp_ = {};
  }
  if (!maps_ && try_populate(buffers, is_write)) {
    for (const segment buffer : buffers) {
      const auto [start, end] = get_bounds(buffer);
      const auto next = file_ranges_.lower_bound(end);
      const bool is_recorded = next != file_ranges_.end() && next->second <= start;
      const bool may_have_file = !is_owned(start, end);
      if (start < end && !(may_have_file && is_recorded)) record_range(start, end, may_have_file);
    }
    return std::nullopt;
  }

  maps_parser parser;
  memory_mapping current;
  std::uintptr_t used_end = 0;  // The highest end of any buffer in `current`, if that maps a file.
  for (const segment buffer : buffers) {
    auto address = reinterpret_cast<std::uintptr_t>(buffer.data());
    if (buffer.size() > max_address - address) return fault{max_address, "is not mapped"};
    for (const std::uintptr_t end = address + buffer.size(); address < end; address = current.end) {
      if (address < current.start || address >= current.end) {
        if (const auto truncation = probe_file_end(used_end)) return truncation;
        const auto queried = query_mapping(maps_, address);
        current = queried ? *queried : parser.find_mapping(address);
        used_end = 0;
        if (address < current.start) return fault{address, "is not mapped"};
        if (!current.is_readable && !current.is_writable) return fault{address, "is mapped with PROT_NONE"};
        if (is_write && !current.is_writable) return fault{address, "is read-only"};
        current.has_file = current.has_file && !is_owned(current.start, current.end);
        record_range(current.start, current.end, current.has_file);
      }
      if (current.has_file) used_end = std::max(used_end, std::min(end, current.end));
    }
  }
  return probe_file_end(used_end);
}

void address_space::add_owned_mapping(segment pages) {
  const auto page_size = static_cast<std::uintptr_t>(::getpagesize());
  const auto [start, end] = get_bounds(pages);
  owned_mappings_.emplace(start, (end + page_size - 1) / page_size * page_size);
}

void address_space::remove_owned_mapping(segment pages) noexcept { owned_mappings_.erase(get_bounds(pages).first); }

bool address_space::is_owned(std::uintptr_t start, std::uintptr_t end) const noexcept {
  const auto nearest = owned_mappings_.lower_bound(start);
  return nearest != owned_mappings_.end() && end <= nearest->second;
}

void address_space::record_range(std::uintptr_t start, std::uintptr_t end, bool may_have_file) {
  // Nothing reports an unmapped file, so stale ranges accumulate. A range that is too large costs only probes.
  constexpr std::size_t max_range_count = 4096;
  if (file_ranges_.size() >= max_range_count) file_ranges_ = {{max_address, 0}};

  auto next = file_ranges_.upper_bound(start);
  if (may_have_file && next != file_ranges_.end() && next->first == end && next->second == start) return;
  while (next != file_ranges_.end() && next->second < end) {
    if (next->second < start) file_ranges_.emplace_hint(next, start, next->second);
    if (next->first > end) {
      next->second = end;
    } else {
      next = file_ranges_.erase(next);
    }
  }
  if (may_have_file) file_ranges_.emplace_hint(next, end, start);
}

bool address_space::may_map_file(std::span<const segment> buffers) const noexcept {
  return !file_ranges_.empty() && std::ranges::any_of(buffers, [this](segment buffer) {
    const auto [start, end] = get_bounds(buffer);
    const auto next = file_ranges_.upper_bound(start);
    return next != file_ranges_.end() && next->second < end;
  });
}

std::optional<address_space::fault> address_space::find_truncation(std::span<const segment> buffers, position start,
                                                                   std::size_t size) const noexcept {
  if (file_ranges_.empty()) return std::nullopt;
  auto current = file_ranges_.end();
  std::uintptr_t used_end = 0;  // The highest end of any buffer in `current`.
  for (segment bytes; !(bytes = take_segment(buffers, start, size)).empty(); size -= bytes.size()) {
    const auto [address, end] = get_bounds(bytes);
    for (auto next = file_ranges_.upper_bound(address); next != file_ranges_.end() && next->second < end; ++next) {
      if (std::exchange(current, next) != next) {
        if (const auto truncation = probe_file_end(std::exchange(used_end, 0))) return truncation;
      }
      used_end = std::max(used_end, std::min(end, next->first));
    }
  }
  return probe_file_end(used_end);
}

}  // namespace weft::detail
