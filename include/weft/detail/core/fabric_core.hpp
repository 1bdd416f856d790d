#pragma once

#include <weft/detail/core/operation.hpp>
#include <weft/detail/core/reactor.hpp>
#include <weft/fabric_options.hpp>
#include <weft/stats.hpp>

#include <memory>

namespace weft::detail {

/// The compiled implementation of a `fabric`.
class fabric_core : public std::enable_shared_from_this<fabric_core> {
 public:
  virtual ~fabric_core() = default;

  /// Initializes libfabric and discovers the providers. Throws `failure`.
  virtual void open() = 0;

  virtual void on_pass() = 0;
  virtual void on_readable(watch_id id) = 0;
  virtual void on_timer() = 0;

  /// Called when the event loop is destroyed. Closes all objects and destroys pending handlers without invoking them.
  virtual void shutdown() noexcept = 0;

  /// Completes an operation that cannot start, with `error`.
  virtual void fail_operation(operation& op, status error) = 0;

  virtual fabric_stats stats() = 0;

  [[nodiscard]] reactor& get_reactor() const noexcept { return *reactor_; }

 protected:
  explicit fabric_core(std::unique_ptr<reactor> event_loop) : reactor_(std::move(event_loop)) {}

 private:
  std::unique_ptr<reactor> reactor_;
};

std::shared_ptr<fabric_core> make_fabric_core(std::unique_ptr<reactor> event_loop, fabric_options options);

}  // namespace weft::detail
