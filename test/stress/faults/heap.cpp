#include "stress/faults/heap.hpp"

#include <weft/detail/core/operation.hpp>

#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <new>

namespace weft::test::heap {
namespace {

// Each trial opens new endpoints. Reusing the freed buffers of the previous one avoids most of its page faults.
[[maybe_unused]] const bool retains_freed_memory =
    ::mallopt(M_MMAP_THRESHOLD, 32 << 20) != 0 && ::mallopt(M_TRIM_THRESHOLD, 512 << 20) != 0;

std::atomic<std::ptrdiff_t> live_block_count;
std::atomic<int> allocations_failed;
thread_local failure_plan active_plan{.failure_count = 0};
thread_local int suppression_depth = 0;
thread_local std::size_t allocations = 0;

void* allocate(std::size_t size) {
  if (suppression_depth == 0 && active_plan.failure_count > 0 && size >= active_plan.min_size &&
      active_plan.skip_count-- <= 0) {
    --active_plan.failure_count;
    ++allocations_failed;
    throw std::bad_alloc();
  }
  void* block = std::malloc(size);
  if (!block) throw std::bad_alloc();
  ++allocations;
  ++live_block_count;
  return block;
}

void deallocate(void* block) noexcept {
  if (block) --live_block_count;
  std::free(block);
}

void empty_free_lists() {
  for (std::size_t size = 16; size <= std::size_t{1} << 20U; size += size < 1024 ? 16 : size) {
    for (const std::size_t before = allocations; allocations == before;) ::operator delete(detail::allocate_node(size));
  }
}

}  // namespace

std::ptrdiff_t get_live_block_count() { return live_block_count; }

void arm(const failure_plan& plan) {
  empty_free_lists();
  allocations_failed = 0;
  active_plan = plan;
}

void disarm() { active_plan.failure_count = 0; }
int get_failure_count() { return allocations_failed; }

fault_suppression::fault_suppression() { ++suppression_depth; }
fault_suppression::~fault_suppression() { --suppression_depth; }

}  // namespace weft::test::heap

// AddressSanitizer defines every overload separately, so each must be replaced here.
void* operator new(std::size_t size) { return weft::test::heap::allocate(size); }
void* operator new[](std::size_t size) { return weft::test::heap::allocate(size); }
void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  const weft::test::heap::fault_suppression suppression;
  return weft::test::heap::allocate(size);
}
void operator delete(void* block) noexcept { weft::test::heap::deallocate(block); }
void operator delete[](void* block) noexcept { weft::test::heap::deallocate(block); }
void operator delete(void* block, std::size_t /*size*/) noexcept { weft::test::heap::deallocate(block); }
void operator delete[](void* block, std::size_t /*size*/) noexcept { weft::test::heap::deallocate(block); }
