// Validates the application's buffers, so that a bad address gives an error instead of a signal or a partial transfer.

#pragma once

#include <weft/detail/core/operation.hpp>
#include <weft/remote_access.hpp>

#include <optional>

namespace weft::detail {

class engine;

/// A check costs a system call, which is as much as copying some tens of KiB. Smaller transfers are not checked.
inline constexpr std::size_t min_checked_size = std::size_t{64} << 10U;

/// Returns a `bad_address` failure unless all of `buffers` is mapped, allows `access`, and lies within any file that it
/// maps. Memory in a region is checked only for the last of these, and device memory that the fabric
/// knows is not checked. Needs the lock.
[[nodiscard]] std::optional<failure> find_bad_range(engine& owner, std::span<const segment> buffers,
                                                    remote_access access);

/// As `find_bad_range`, for the buffers of a send, put or get of at least `min_checked_size`. A receive passes, since
/// its message may be small.
[[nodiscard]] inline std::optional<failure> find_bad_buffer(engine& owner, const transfer& op) {
  if (op.size < min_checked_size || op.kind == transfer::opcode::receive) return std::nullopt;
  return find_bad_range(owner, op.buffers,
                        op.kind == transfer::opcode::get ? remote_access::write : remote_access::read);
}

/// As `find_bad_range`, for memory that peers will access with `rights`. Any device memory passes. Throws
/// `failure`.
void check_exposed_range(engine& owner, segment memory, remote_access rights);

}  // namespace weft::detail
