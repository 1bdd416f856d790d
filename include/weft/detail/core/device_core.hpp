#pragma once

#include <weft/detail/core/memory_core.hpp>

#include <memory>

namespace weft::detail {

[[nodiscard]] bool is_device_region(const region_core& core) noexcept;

/// The compiled implementation of `cuda::async_wait`.
class stream_waiter_core : public cancellable {
 public:
  virtual void wait(operation& op, void* stream) = 0;
};

std::shared_ptr<stream_waiter_core> get_stream_waiter(const std::shared_ptr<fabric_core>& fabric);

}  // namespace weft::detail
