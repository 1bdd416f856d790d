// When its socket is full, tcp copies up to 9000 bytes to a staging buffer and completes their sends. A close then
// discards them. FI_TCP_STAGING_SBUF_SIZE=0 prevents that, but only if it is set before libfabric is initialized.

#pragma once

#include <rdma/fi_endpoint.h>

#include <cstdint>
#include <string_view>

namespace weft::detail::ofi {

/// tcp reads up to 9000 bytes ahead, and copies them to their destination in user space. Valid while its endpoint is
/// open.
class prefetch_buffer {
 public:
  prefetch_buffer() = default;
  explicit prefetch_buffer(std::uintptr_t* capacity) noexcept : capacity_(capacity) {}

  [[nodiscard]] bool is_enabled() const noexcept { return capacity_ && *capacity_ > 0; }
  /// Makes the kernel write all later data, so that a bad address gives an error instead of a signal. Each transfer
  /// then costs one more system call. Requires `is_enabled()`.
  void disable() noexcept { *capacity_ = 0; }

 private:
  std::uintptr_t* capacity_ = nullptr;
};

/// Sets the capacity of a tcp `FI_EP_MSG` endpoint's staging buffer to 0. Call directly after `fi_endpoint`.
/// Throws `failure` if the endpoint's layout is unknown, unless the provider's variable has disabled the buffer.
prefetch_buffer disable_staging_buffer(fid_ep& endpoint, std::string_view provider);

}  // namespace weft::detail::ofi
