#pragma once

#include <weft/address.hpp>
#include <weft/detail/launch.hpp>
#include <weft/detail/timed_operation.hpp>
#include <weft/fabric.hpp>

#include <memory>
#include <string>
#include <utility>

namespace weft::detail {

/// The state of an I/O object: a fabric, an executor, and a compiled core that the destructor closes. The core is null
/// after a move or a failed construction.
template <class Core>
class io_handle {
 public:
  io_handle(const fabric& owner_fabric, asio::any_io_executor executor, std::shared_ptr<Core> core)
      : fabric_(owner_fabric), executor_(std::move(executor)), core_(std::move(core)) {}

  io_handle(const io_handle&) = delete;
  io_handle& operator=(const io_handle&) = delete;

  // As with a socket, the source keeps its executor.
  io_handle(io_handle&& other) noexcept
      // NOLINTNEXTLINE(performance-move-constructor-init)
      : fabric_(other.fabric_), executor_(other.executor_), core_(std::move(other.core_)) {}

  io_handle& operator=(io_handle&& other) noexcept {
    if (this == &other) return *this;
    close();
    core_ = std::move(other.core_);
    fabric_ = other.fabric_;
    executor_ = other.executor_;
    return *this;
  }

  ~io_handle() { close(); }

  [[nodiscard]] const asio::any_io_executor& get_executor() const noexcept { return executor_; }
  [[nodiscard]] const fabric& get_fabric() const noexcept { return fabric_; }
  [[nodiscard]] const std::shared_ptr<Core>& core() const noexcept { return core_; }

  /// Throws `failure`, with `context` as the prefix of its text, if the core is null.
  [[nodiscard]] Core& get_core_or_throw(const char* context) const {
    if (core_) return *core_;
    throw failure(status::bad_descriptor, std::string(context) + ": the object has been moved from, or failed to open");
  }

  /// Returns the result of the core's `getter`, or a value-initialized result if the core is null.
  template <class Result, class Base>
  [[nodiscard]] Result query(Result (Base::*getter)()) const {
    return core_ ? (*core_.*getter)() : Result();
  }

  [[nodiscard]] address local_address() const { return access::make<address>(query(&Core::local_address)); }

  void cancel() {
    if (core_) core_->cancel_all();
  }

  void cancel(error_code& ec) {
    cancel();
    ec.clear();
  }

  void close() noexcept {
    if (core_) core_->close();
  }

  void close(error_code& ec) noexcept {
    close();
    ec.clear();
  }

  /// Starts an operation of type `Op` by calling `start(core, op)`.
  template <class Op, class Token, class Start, class Buffers = no_buffers>
  auto launch(Token&& token, Start start, const Buffers& buffers = {}) {
    return asio::async_initiate<Token, typename Op::signature>(initiation<Op>{this}, token, std::move(start),
                                                               normalize_buffers(buffers));
  }

 private:
  template <class Op>
  struct initiation {
    using executor_type = asio::any_io_executor;
    [[nodiscard]] executor_type get_executor() const noexcept { return self->executor_; }

    [[nodiscard]] timed_operation_initiation<Op, io_handle> make_timed() const noexcept { return {self}; }

    template <class Handler, class Start, class Buffers>
    void operator()(Handler&& handler, Start start, const Buffers& buffers) const {
      start_operation<Op>(std::forward<Handler>(handler), access::core(self->fabric_), self->executor_, self->core_,
                          buffers, start);
    }

    io_handle* self;
  };

  fabric fabric_;
  asio::any_io_executor executor_;
  std::shared_ptr<Core> core_;
};

}  // namespace weft::detail
