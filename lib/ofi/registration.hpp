#pragma once

#include <weft/detail/core/operation.hpp>

#include <rdma/fi_domain.h>

#include <cstdint>
#include <optional>
#include <utility>

#include "base/assert.hpp"
#include "ofi/handle.hpp"
#include "ofi/traits.hpp"

namespace weft::detail::ofi {

/// The libfabric access bits of a registration.
enum class access_flags : std::uint64_t {
  source = FI_SEND | FI_WRITE,
  sink = FI_RECV | FI_READ,
  local = source | sink,
  remote_read = FI_REMOTE_READ,
  remote_write = FI_REMOTE_WRITE,
};

constexpr access_flags operator|(access_flags a, access_flags b) noexcept {
  return access_flags{std::to_underlying(a) | std::to_underlying(b)};
}

constexpr bool includes(access_flags flags, access_flags required) noexcept { return (flags | required) == flags; }

/// Where memory is registered: in `domain`, and bound to `endpoint` if the provider requires FI_MR_ENDPOINT.
struct registration_scope {
  fid_domain* domain = nullptr;
  fid_ep* endpoint = nullptr;
  ofi::traits traits;
  std::size_t key_size = 0;
};

/// Registered memory, in the `mr_mode` that the provider requires.
class registration {
 public:
  /// Throws `failure`, which names RLIMIT_MEMLOCK if that is the cause.
  registration(const registration_scope& scope, segment memory, access_flags access,
               std::optional<int> cuda_device = std::nullopt);

  [[nodiscard]] segment get_bytes() const noexcept { return bytes_; }
  [[nodiscard]] void* get_descriptor() const noexcept { return descriptor_; }

  /// The RMA address by which a peer refers to `byte`, which must be inside the registration.
  [[nodiscard]] rma_address get_rma_address(const std::byte* byte) const noexcept {
    WEFT_ASSERT(byte >= bytes_.data() && byte <= bytes_.data() + bytes_.size());
    return {base_.address + static_cast<std::uint64_t>(byte - bytes_.data()), base_.key};
  }

  void close() noexcept { region_.reset(); }

 private:
  handle<fid_mr> region_;
  segment bytes_;
  void* descriptor_ = nullptr;
  rma_address base_;
};

/// Whether closed registrations stay in a cache, and so remain accessible to peers.
bool caches_registrations(const registration_scope& scope);

}  // namespace weft::detail::ofi
