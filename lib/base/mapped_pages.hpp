#pragma once

#include <weft/detail/core/operation.hpp>

#include <sys/mman.h>

#include <cstddef>
#include <memory>

#include "base/descriptor.hpp"
#include "base/text.hpp"

namespace weft::detail {

/// Zeroed, page-aligned memory, so that registering it pins no other data. Pages are committed on first access.
class mapped_pages {
 public:
  /// Throws `failure`.
  explicit mapped_pages(std::size_t size) : memory_(nullptr, unmap_deleter{size}) {
    void* mapped = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw failure(status::no_memory, "cannot allocate " + format_byte_count(size));
    memory_.reset(static_cast<std::byte*>(mapped));
  }

  /// A shared mapping of the first `size` bytes of `file`. Throws `failure`.
  mapped_pages(const descriptor& file, std::size_t size, int protection = PROT_READ | PROT_WRITE)
      : memory_(nullptr, unmap_deleter{size}) {
    void* mapped = ::mmap(nullptr, size, protection, MAP_SHARED, file.get(), 0);
    if (mapped == MAP_FAILED) throw make_system_failure("cannot map shared memory");
    memory_.reset(static_cast<std::byte*>(mapped));
  }

  [[nodiscard]] segment get_bytes() const noexcept { return {memory_.get(), memory_.get_deleter().size}; }

 private:
  struct unmap_deleter {
    void operator()(std::byte* memory) const noexcept { ::munmap(memory, size); }
    std::size_t size;
  };

  std::unique_ptr<std::byte, unmap_deleter> memory_;
};

}  // namespace weft::detail
