#pragma once

#include <weft/detail/core/operation.hpp>

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string_view>

#include "base/descriptor.hpp"
#include "base/process_stamp.hpp"

namespace weft::detail {

/// Asks the kernel which addresses this process can access. The cost depends on the number of mappings, and not on
/// their size: a large sparse or file-backed range is neither committed nor read.
class address_space {
 public:
  struct fault {
    std::uintptr_t address;
    std::string_view reason;
  };

  address_space() noexcept;

  /// Returns an address in `buffers` at which a read, or a write if `is_write` is set, would raise a signal.
  [[nodiscard]] std::optional<fault> find_fault(std::span<const segment> buffers, bool is_write);

  // A file can be truncated at any time, so weft asks again directly before it copies. These two require that
  // `find_fault` has accepted `buffers`, and make no system call for anonymous memory.
  [[nodiscard]] bool may_map_file(std::span<const segment> buffers) const noexcept;
  /// Returns an address beyond the end of a mapped file, in the `size` bytes of `buffers` that follow `start`.
  [[nodiscard]] std::optional<fault> find_truncation(
      std::span<const segment> buffers, position start = {},
      std::size_t size = std::numeric_limits<std::size_t>::max()) const noexcept;

  /// Until `remove_owned_mapping`, `pages` is never probed. It must be a mapping of weft's own, which cannot shrink.
  void add_owned_mapping(segment pages);
  void remove_owned_mapping(segment pages) noexcept;

 private:
  [[nodiscard]] bool is_owned(std::uintptr_t start, std::uintptr_t end) const noexcept;
  void record_range(std::uintptr_t start, std::uintptr_t end, bool may_have_file);

  descriptor maps_;  // Empty if the kernel has no `PROCMAP_QUERY`.
  process_stamp stamp_;
  // From end to start, the disjoint ranges that may have mapped a file at their latest check.
  std::map<std::uintptr_t, std::uintptr_t> file_ranges_;
  std::map<std::uintptr_t, std::uintptr_t, std::greater<>> owned_mappings_;  // From start to end.
};

}  // namespace weft::detail
