// Anonymous files (memfds), through which two processes share memory.

#pragma once

#include <cstddef>
#include <optional>

#include "base/descriptor.hpp"

namespace weft::detail {

/// Creates a zeroed file of `size` bytes, with no page allocated. Throws `failure`.
descriptor create_memory_file(const char* name, std::size_t size);

/// Makes the size of `file` and its set of seals final, with `extra_seals` added. Throws `failure`.
void seal_memory_file(const descriptor& file, int extra_seals = 0);

struct memory_file_status {
  std::size_t size;
  std::size_t allocated_size;
};

/// Returns `nullopt` unless `file`, which may come from a peer, has `extra_seals`, and no access to a mapping of it can
/// raise a signal.
std::optional<memory_file_status> query_sealed_file(const descriptor& file, int extra_seals = 0) noexcept;

}  // namespace weft::detail
