#pragma once

#include <weft/detail/access.hpp>
#include <weft/detail/fabric_service.hpp>
#include <weft/error.hpp>
#include <weft/fabric_options.hpp>
#include <weft/stats.hpp>

#include <boost/asio/any_io_executor.hpp>

#include <memory>
#include <utility>

namespace weft {

/// The object from which endpoints, channels and listeners are constructed. It holds an executor, the provider
/// selection, and the domains and queues that are opened for those objects.
///
/// A `fabric` is a cheap, thread-safe shared handle. Its copies refer to the same fabric, and each object constructed
/// from it keeps it open. Constructing the first fabric initializes libfabric, which blocks for about 100 ms.
class fabric {
 public:
  using executor_type = boost::asio::any_io_executor;

  /// Opens a fabric on the executor of an `io_context`, or on a strand on such an executor.
  /// @throws setup_error The provider or an interface is missing, or `executor` is of another kind.
  template <class = void>  // Defers the instantiation of `asio_reactor`.
  explicit fabric(executor_type executor, fabric_options options = {})
      : core_(detail::fabric_service::make_fabric(executor, std::move(options))), executor_(std::move(executor)) {
    detail::invoke_or_throw([&] { core_->open(); });
  }

  /// Opens a fabric on the executor of an `io_context`, or on a strand on such an executor.
  /// @param[out] ec Set if the provider or an interface is missing, or `executor` is of another kind. Every later use
  /// of the fabric then fails too.
  template <class = void>  // Defers the instantiation of `asio_reactor`.
  fabric(executor_type executor, fabric_options options, error_code& ec)
      : core_(detail::fabric_service::make_fabric(executor, std::move(options))), executor_(std::move(executor)) {
    detail::invoke_or_set_error(ec, [&] { core_->open(); });
  }

  /// Constructs another handle to the same fabric. A move also copies, so a handle is never empty.
  fabric(const fabric&) = default;

  /// Makes this a handle to the other fabric. A move also copies, so a handle is never empty.
  fabric& operator=(const fabric&) = default;
  ~fabric() = default;

  [[nodiscard]] executor_type get_executor() const noexcept { return executor_; }

  /// Returns the traffic and resource counters since construction, for each NIC port and in total.
  [[nodiscard]] fabric_stats stats() const { return core_->stats(); }

  /// Returns whether `a` and `b` are handles to the same fabric.
  friend bool operator==(const fabric& a, const fabric& b) noexcept { return a.core_ == b.core_; }

 private:
  friend detail::access;
  explicit fabric(std::shared_ptr<detail::fabric_core> core)
      : core_(std::move(core)), executor_(detail::asio_reactor::from_core(*core_).get_executor()) {}

  std::shared_ptr<detail::fabric_core> core_;
  executor_type executor_;
};

}  // namespace weft
