#pragma once

#include <weft/detail/core/fabric_core.hpp>
#include <weft/detail/core/location.hpp>
#include <weft/detail/core/operation.hpp>

#include <memory>

namespace weft::detail {

/// An owner of operations that a cancellation slot can cancel.
class cancellable {
 public:
  virtual ~cancellable() = default;
  /// Does nothing if the operation has completed.
  virtual void cancel(operation_id id, cancel_mode mode) = 0;
};

/// The compiled implementation of an I/O object. Each function acquires the fabric's lock itself.
class object_core : public cancellable {
 public:
  virtual void cancel_all() = 0;
  virtual void close() noexcept = 0;
  virtual bool is_open() = 0;
  virtual location local_address() = 0;
  virtual std::shared_ptr<fabric_core> fabric() = 0;
};

}  // namespace weft::detail
