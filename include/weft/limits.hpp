#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <cstddef>

namespace weft {

/// The limits and capabilities of a connection or an `rdm_endpoint`. All fields are zero until a connection is
/// established.
struct limits {
  std::size_t max_message_size = 0;  ///< The maximum size of a sent message, in bytes.
  /// The maximum size of the private data in a connection request, an acceptance or a rejection, in bytes.
  std::size_t max_private_data = 0;

  /// Whether `async_fetch_add` and `async_compare_swap` are supported.
  bool atomics = false;

  /// Whether this side refuses a peer's access that exceeds a grant's rights, or comes after its revocation. The value
  /// is false in these cases:
  /// - The provider is `opx`.
  /// - The provider is `shm`, and `rdm_options::introductions` is false.
  bool enforces_access = false;

  /// Whether the provider requires local buffers to be registered. If so, a `memory_region` or a `buffer_pool` avoids
  /// per-transfer copies and registrations.
  bool needs_registration = false;
};

}  // namespace weft
