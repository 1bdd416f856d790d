#include <weft/detail/core/memory_core.hpp>

#include <algorithm>
#include <new>

#include "base/format.hpp"
#include "base/text.hpp"
#include "memory/ticket.hpp"

namespace weft::detail {
namespace {

failure make_bounds_failure(status error, std::size_t index, const extent& current, std::uint64_t offset,
                            const std::string& container) {
  return {error, format_text("extent {}, of {} at offset {}, does not fit in {}", index,
                             format_byte_count(current.size), offset, container)};
}

// Throws `failure`.
std::size_t build_plan(extent_plan& plan, segment buffer, std::uint64_t ticket_size, std::span<const extent> extents) {
  if (extents.size() > max_extents) {
    throw failure(status::invalid_argument,
                  format_text("a put or get takes at most {} extents, but has {}", max_extents, extents.size()));
  }
  plan.buffers.reserve(extents.size());
  plan.offsets.reserve(extents.size());
  std::size_t total = 0;
  const extent* previous = nullptr;
  for (const extent& current : extents) {
    const auto index = static_cast<std::size_t>(&current - extents.data());
    if (!is_in_bounds(current.local, current.size, buffer.size())) {
      throw make_bounds_failure(status::invalid_argument, index, current, current.local,
                                "a buffer of " + format_byte_count(buffer.size()));
    }
    if (!is_in_bounds(current.remote, current.size, ticket_size)) {
      throw make_bounds_failure(status::access_denied, index, current, current.remote,
                                "a ticket of " + format_byte_count(ticket_size));
    }
    if (current.size == 0) continue;
    if (previous && previous->local + previous->size == current.local &&
        previous->remote + previous->size == current.remote) {
      plan.buffers.back() = {plan.buffers.back().data(), plan.buffers.back().size() + current.size};
    } else {
      plan.buffers.push_back(buffer.subspan(current.local, current.size));
      plan.offsets.push_back(current.remote);
    }
    plan.end_offset = std::max(plan.end_offset, current.remote + current.size);
    total += current.size;
    previous = &current;
  }
  return total;
}

}  // namespace

void plan_extents(remote_transfer& op, std::span<const extent> extents) noexcept {
  op.plan = std::make_unique<extent_plan>();
  extent_plan& plan = *op.plan;
  try {
    op.size = build_plan(plan, op.buffers.front(), op.target.size, extents);
    op.buffers = plan.buffers;
    op.offsets = plan.offsets;
  } catch (const failure& cause) {
    plan = {.error = cause.get_code(), .error_text = cause.what()};
  } catch (const std::bad_alloc&) {
    plan = {.error = status::no_memory, .error_text = "cannot allocate the extent list"};
  }
}

}  // namespace weft::detail
