// The validation of a peer's put, get or atomic, for every path on which the CPU serves it.

#pragma once

#include <atomic>
#include <expected>
#include <optional>

#include "memory/ticket.hpp"

namespace weft::detail {

/// Memory that a peer may access. The caller has found it by the key or grant id in the peer's request.
struct grant_view {
  /// The `size` bytes at `address`, or `nullopt` if they are out of bounds or `required` exceeds `cpu_rights`.
  [[nodiscard]] std::optional<segment> get_range(std::uint64_t address, std::uint64_t size,
                                                 remote_access required) const noexcept {
    const std::uint64_t offset = address - base_address;
    if (!is_access_allowed(cpu_rights, memory.size(), required, offset, size)) return std::nullopt;
    return memory.subspan(offset, size);
  }

  /// Applies a compare-and-swap if `expected` is set, and otherwise a fetch-and-add, to the word at `address`. Returns
  /// its previous value, `access_denied`, or `invalid_argument` if it is misaligned.
  [[nodiscard]] std::expected<std::uint64_t, status> apply_atomic(
      std::uint64_t address, std::uint64_t operand, std::optional<std::uint64_t> expected) const noexcept {
    const auto bytes = get_range(address, sizeof operand, remote_access::read_write);
    if (!bytes) return std::unexpected(status::access_denied);
    if (reinterpret_cast<std::uintptr_t>(bytes->data()) % sizeof operand != 0) {
      return std::unexpected(status::invalid_argument);
    }
    const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(bytes->data()));
    if (!expected) return word.fetch_add(operand);
    word.compare_exchange_strong(*expected, operand);
    return *expected;
  }

  segment memory;
  remote_access rights;
  std::uint64_t base_address = 0;     ///< The peer's address for the first byte of `memory`.
  remote_access cpu_rights = rights;  ///< `none` for device memory, which the CPU cannot access.
};

}  // namespace weft::detail
