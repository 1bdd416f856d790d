#pragma once

#include <weft/detail/core/memory_core.hpp>

namespace weft::detail {

/// Set in the id of a grant of device memory, so that every ticket and every call tells its initiator.
inline constexpr std::uint64_t device_grant_bit = std::uint64_t{1} << 63U;

constexpr bool is_device_grant(grant_id grant) noexcept {
  return (static_cast<std::uint64_t>(grant) & device_grant_bit) != 0;
}

inline bool is_atomic(const transfer& op) noexcept {
  return op.kind == transfer::opcode::fetch_add || op.kind == transfer::opcode::compare_swap;
}

/// Whether `offset + size <= limit`, without overflow.
constexpr bool is_in_bounds(std::uint64_t offset, std::uint64_t size, std::uint64_t limit) noexcept {
  return offset <= limit && size <= limit - offset;
}

/// Whether a grant of `grant_size` bytes with the rights `granted` allows a `required` access to `size` bytes at
/// `offset`. Initiators and targets both validate with this.
constexpr bool is_access_allowed(remote_access granted, std::uint64_t grant_size, remote_access required,
                                 std::uint64_t offset, std::uint64_t size) noexcept {
  return (granted & required) == required && is_in_bounds(offset, size, grant_size);
}

/// The end of the range that a put or get accesses, relative to `op.offset`.
inline std::uint64_t get_end_offset(const remote_transfer& op) noexcept {
  return op.plan ? op.plan->end_offset : op.size;
}

remote_access get_required_rights(transfer::opcode kind) noexcept;

/// The initiator's local validation of rights, bounds and alignment.
status check_access(const remote_transfer& op) noexcept;

/// The error message for an operation that `check_access` rejects.
std::string describe_access_error(const remote_transfer& op);

}  // namespace weft::detail
