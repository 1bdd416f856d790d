// Verifies that the process id in an shm endpoint's file identifies the endpoint's owner.
//
// The provider accesses a peer's memory by that id after finding the same id at an address that the peer published.
// With two pid namespaces and no address randomization, that check passes for the wrong process, often the caller.
//
// shm, 1.17 to 2.6. No upstream report is known.

#pragma once

#include <cstdint>

#include "base/mapped_pages.hpp"

namespace weft::detail::ofi {

enum class owner_check_result {
  unverified,  ///< The process is unreadable, or the owner published no identity.
  owner,
  other_process,
};

/// Published by an endpoint: process `process_id` stores `token` at `address`. All zeros mean no identity.
struct owner_identity {
  [[nodiscard]] owner_check_result verify() const noexcept;

  std::uint64_t process_id = 0;
  std::uint64_t address = 0;
  std::uint64_t token = 0;
};

/// Stores the token in a page next to the provider's mappings, so that it is readable whenever they are.
class owner_token {
 public:
  /// Throws `failure`.
  owner_token();

  [[nodiscard]] owner_identity get_identity() const noexcept;

 private:
  mapped_pages page_{sizeof(std::uint64_t)};
};

}  // namespace weft::detail::ofi
