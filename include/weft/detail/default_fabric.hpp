#pragma once

#include <weft/fabric.hpp>

#include <boost/asio/execution_context.hpp>
#include <boost/asio/io_context.hpp>

#include <mutex>
#include <optional>

namespace weft::detail {

/// Owns the fabric that is shared by a context's objects that are constructed from an executor alone.
class default_fabric final : public asio::execution_context::service {
 public:
  static inline asio::execution_context::id id;

  explicit default_fabric(asio::execution_context& context) : service(context) {}

  /// Throws `setup_error`.
  template <class = void>  // Defers the instantiation of `asio_reactor`.
  static fabric get_or_create(const asio::any_io_executor& executor) {
    asio::io_context* const context = fabric_service::find_io_context(executor);
    if (!context) return fabric(executor);  // The constructor throws the specific error.
    auto& self = asio::use_service<default_fabric>(static_cast<asio::execution_context&>(*context));
    const std::lock_guard lock(self.mutex_);
    // Not on `executor`, which may be the strand of one connection.
    if (!self.fabric_) self.fabric_.emplace(context->get_executor());
    return *self.fabric_;
  }

 private:
  void shutdown() override { fabric_.reset(); }

  std::mutex mutex_;
  std::optional<fabric> fabric_;
};

}  // namespace weft::detail
