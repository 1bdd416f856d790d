#include "heap.hpp"

#include <malloc.h>

#include <cerrno>
#include <cstdlib>
#include <new>
#include <stdexcept>

namespace {

std::atomic<std::uint64_t>* allocation_counter = nullptr;

[[maybe_unused]] void* count_allocation(void* block) {
  if (allocation_counter != nullptr) allocation_counter->fetch_add(1, std::memory_order_relaxed);
  return block;
}

}  // namespace

#ifndef WEFT_SANITIZED
// Replacing operator new is insufficient: Asio calls aligned_alloc, and libfabric is C.
// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): glibc's names.
extern "C" {

void* __libc_malloc(std::size_t size);
void* __libc_calloc(std::size_t count, std::size_t size);
void* __libc_realloc(void* block, std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);

void* malloc(std::size_t size) noexcept { return count_allocation(__libc_malloc(size)); }
void* calloc(std::size_t count, std::size_t size) noexcept { return count_allocation(__libc_calloc(count, size)); }
void* realloc(void* block, std::size_t size) noexcept { return count_allocation(__libc_realloc(block, size)); }
void* memalign(std::size_t alignment, std::size_t size) noexcept {
  return count_allocation(__libc_memalign(alignment, size));
}
void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept { return memalign(alignment, size); }

int posix_memalign(void** result, std::size_t alignment, std::size_t size) noexcept {
  void* block = memalign(alignment, size);
  if (block == nullptr) return ENOMEM;
  *result = block;
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
#endif

namespace bench {

void count_allocations_in(std::atomic<std::uint64_t>& counter) {
  allocation_counter = &counter;

  // These reach malloc and aligned_alloc from inside another shared library, as weft's and libfabric's calls do.
  const std::uint64_t before = counter;
  void* volatile plain = ::operator new(1);
  void* volatile aligned = ::operator new(64, std::align_val_t{64});
  ::operator delete(plain);
  ::operator delete(aligned, std::align_val_t{64});
  if (counter != before + 2) throw std::runtime_error("allocations are not being counted; is malloc replaced?");
}

}  // namespace bench
