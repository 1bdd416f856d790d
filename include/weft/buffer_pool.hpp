#pragma once

#include <weft/detail/check_toolchain.hpp>
#include <weft/detail/core/memory_core.hpp>
#include <weft/detail/io_handle.hpp>
#include <weft/fabric.hpp>
#include <weft/remote_access.hpp>

#include <boost/asio/buffer.hpp>

#include <cstddef>
#include <memory>
#include <tuple>
#include <utility>

namespace weft {

/// Exclusive ownership of one block of a `buffer_pool`. The destructor returns the block to the pool. A lease may be
/// destroyed on any thread, and may outlive its pool.
class lease {
 public:
  /// Constructs an empty lease, which holds no block.
  lease() = default;

  /// Returns whether the lease holds a block.
  explicit operator bool() const noexcept { return block_ != nullptr; }

  [[nodiscard]] std::byte* data() const noexcept { return block_.get(); }
  [[nodiscard]] std::size_t size() const noexcept { return block_ ? block_.get_deleter().pool->block_size : 0; }

  /// Returns the whole block as an Asio buffer. If the lease holds no block, the buffer is empty.
  [[nodiscard]] boost::asio::mutable_buffer buffer() const noexcept { return {data(), size()}; }

 private:
  friend detail::access;
  explicit lease(detail::pool_block block) noexcept : block_(std::move(block)) {}

  detail::pool_block block_;
};

/// A pool of fixed-size blocks, each aligned to 64 bytes, in a `memory_region` that the pool owns.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: safe.
class buffer_pool {
 public:
  /// The type of the executor for handlers that have no associated executor.
  using executor_type = boost::asio::any_io_executor;

  /// Allocates `count` blocks of `size` bytes, and registers them with `rights` for peers.
  ///
  /// With `remote_access::read`, a channel's large sends from the blocks need no separate registration. Neither does an
  /// `expose` of a block, if `rights` includes all the requested rights. However, such a send or grant gives the peer
  /// the remote key of the whole pool, and only weft in the peer's process then enforces the bounds. A peer on
  /// this host maps the whole pool read-only, also for a put from it, so that the data is copied only once.
  /// @throws setup_error The code is one of these:
  /// - `invalid_argument`: `count` or `size` is zero.
  /// - `no_memory`: the blocks cannot be allocated or registered. `what()` names the limit.
  buffer_pool(const fabric& fabric, std::size_t count, std::size_t size, remote_access rights = remote_access::none)
      : handle_(fabric, fabric.get_executor(),
                detail::invoke_or_throw([&] { return make_core(fabric, count, size, rights); })) {}

  /// Allocates `count` blocks of `size` bytes, and registers them with `rights` for peers. A large send or a grant that
  /// uses those rights gives the peer the key of the whole pool, as `memory_region` explains.
  /// @param[out] ec On a failure, the pool has no blocks, and `ec` is one of these:
  /// - `invalid_argument`: `count` or `size` is zero.
  /// - `no_memory`: the blocks cannot be allocated or registered.
  buffer_pool(const fabric& fabric, std::size_t count, std::size_t size, remote_access rights, error_code& ec)
      : handle_(fabric, fabric.get_executor(),
                detail::invoke_or_set_error(ec, [&] { return make_core(fabric, count, size, rights); })) {}

  /// Allocates `count` blocks of `size` bytes, and registers them with no rights for peers.
  /// @param[out] ec On a failure, the pool has no blocks, and `ec` is one of these:
  /// - `invalid_argument`: `count` or `size` is zero.
  /// - `no_memory`: the blocks cannot be allocated or registered.
  buffer_pool(const fabric& fabric, std::size_t count, std::size_t size, error_code& ec)
      : buffer_pool(fabric, count, size, remote_access::none, ec) {}

  /// Moves the blocks and the pending waits from `other`, which keeps its executor but has no blocks.
  buffer_pool(buffer_pool&& other) noexcept = default;

  /// Completes this pool's pending waits with `operation_aborted`, then moves the blocks and the pending waits from
  /// `other`.
  buffer_pool& operator=(buffer_pool&& other) noexcept = default;

  /// Completes all pending waits with `operation_aborted`. Leases stay valid.
  ~buffer_pool() = default;

  /// Returns the executor for handlers that have no associated executor.
  [[nodiscard]] executor_type get_executor() const noexcept { return handle_.get_executor(); }

  /// Returns the fabric that the pool belongs to.
  [[nodiscard]] const fabric& get_fabric() const noexcept { return handle_.get_fabric(); }

  /// Waits for a free block. Waits complete in FIFO order.
  ///
  /// @par Completion signature
  /// `void(error_code, lease)`
  /// @par Errors
  /// - `operation_aborted`: the wait was cancelled, or the pool was destroyed.
  /// - `bad_descriptor`: the pool has been moved from, or its constructor reported a failure.
  /// @par Cancellation
  /// All cancellation types work.
  template <class Token = boost::asio::deferred_t>
  auto async_acquire(Token&& token = {}) {
    return handle_.launch<acquire_op>(std::forward<Token>(token),
                                      [](detail::pool_core& core, detail::acquire_operation& op) { core.acquire(op); });
  }

  /// Acquires a block without waiting. Returns an empty lease if no block is free.
  [[nodiscard]] lease try_acquire() {
    return detail::access::make<lease>(handle_.query(&detail::pool_core::try_acquire));
  }

  /// Completes all pending waits with `operation_aborted`.
  void cancel() { handle_.cancel(); }

  /// Returns the number of free blocks.
  [[nodiscard]] std::size_t available() const { return handle_.query(&detail::pool_core::available); }

  /// Returns the size of each block, in bytes.
  [[nodiscard]] std::size_t block_size() const noexcept { return handle_.core() ? handle_.core()->block_size : 0; }

  /// Returns the memory that holds all the blocks. For zero-copy transfers on another fabric, register this memory as a
  /// `memory_region` of that fabric.
  [[nodiscard]] boost::asio::mutable_buffer buffer() const noexcept {
    const auto& core = handle_.core();
    return core ? boost::asio::buffer(core->memory.data(), core->memory.size()) : boost::asio::mutable_buffer();
  }

 private:
  struct acquire_op : detail::acquire_operation {
    using signature = void(error_code, lease);
    std::tuple<error_code, lease> make_arguments() noexcept {
      return {detail::to_error_code(result), detail::access::make<lease>(std::move(block))};
    }
  };

  static std::shared_ptr<detail::pool_core> make_core(const fabric& fabric, std::size_t count, std::size_t size,
                                                      remote_access rights) {
    return detail::make_pool_core(detail::access::core(fabric), count, size, rights);
  }

  detail::io_handle<detail::pool_core> handle_;
};

}  // namespace weft
