#pragma once

#include <weft/address.hpp>
#include <weft/detail/core/connection_core.hpp>
#include <weft/detail/io_handle.hpp>
#include <weft/detail/remote_operations.hpp>
#include <weft/extent.hpp>
#include <weft/fabric.hpp>
#include <weft/grant.hpp>
#include <weft/limits.hpp>
#include <weft/stats.hpp>
#include <weft/ticket.hpp>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>

namespace weft {

/// The base class of `channel`, `stream` and `msg_endpoint`: remote access, closing and connection properties.
///
/// Connections are movable, and pending operations move with them. A moved-from object keeps its executor, but its
/// operations fail with `bad_descriptor`. Destruction and move assignment close the connection, as `close()` does.
/// @tparam Core The implementation type, which is not part of the API.
template <class Core>
class basic_connection {
 public:
  /// The type of the executor for handlers that have no associated executor.
  using executor_type = boost::asio::any_io_executor;

  /// Returns the executor for handlers that have no associated executor.
  [[nodiscard]] executor_type get_executor() const noexcept { return handle_.get_executor(); }

  /// Returns the fabric that the connection belongs to.
  [[nodiscard]] const fabric& get_fabric() const noexcept { return handle_.get_fabric(); }

  /// Sets the local address, and therefore the NIC port, of later connects. Port number 0 selects a free port. If a
  /// channel or stream has several rails (connections), all of them use `source`.
  void bind(const address& source) {
    if (handle_.core()) handle_.core()->bind(detail::access::value(source));
  }

  /// Opens `memory` to remote access, and returns a `grant` for it. Any holder of the grant's ticket may read or write
  /// the memory, as `rights` allows. The memory must outlive the grant. Peers are served whenever the `io_context`
  /// runs, but a grant alone does not keep it running. Destroying the grant revokes it. Revoking a grant of a
  /// `msg_endpoint` closes the connection.
  /// @throws setup_error The code is one of these:
  /// - `invalid_argument`: `rights` is `none`.
  /// - `fault`: the memory is not mapped with the access that `rights` needs.
  /// - `no_memory`: the memory cannot be registered.
  /// - `not_connected`: the object is not connected.
  /// - `bad_descriptor`: the object has been moved from.
  [[nodiscard]] grant expose(boost::asio::mutable_buffer memory, remote_access rights) {
    return detail::expose_memory(handle_, memory, rights);
  }

  /// Opens `memory` to remote access, and returns a `grant` for it. Any holder of the grant's ticket may read or write
  /// the memory, as `rights` allows. The memory must outlive the grant. Peers are served whenever the `io_context`
  /// runs, but a grant alone does not keep it running. Destroying the grant revokes it. Revoking a grant of a
  /// `msg_endpoint` closes the connection.
  /// @param[out] ec On a failure, the grant is empty, and `ec` is one of these:
  /// - `invalid_argument`: `rights` is `none`.
  /// - `fault`: the memory is not mapped with the access that `rights` needs.
  /// - `no_memory`: the memory cannot be registered.
  /// - `not_connected`: the object is not connected.
  /// - `bad_descriptor`: the object has been moved from.
  [[nodiscard]] grant expose(boost::asio::mutable_buffer memory, remote_access rights, error_code& ec) {
    return detail::expose_memory(handle_, memory, rights, &ec);
  }

  /// Opens read-only `memory` to remote access, and returns a `grant` for it. Any holder of the grant's ticket may read
  /// the memory. The memory must outlive the grant. Peers are served whenever the `io_context` runs, but a grant alone
  /// does not keep it running. Destroying the grant revokes it. Revoking a grant of a `msg_endpoint` closes the
  /// connection.
  /// @throws setup_error The code is one of these:
  /// - `invalid_argument`: `rights` is `none`, or includes `write`.
  /// - `fault`: the memory is not mapped with the access that `rights` needs.
  /// - `no_memory`: the memory cannot be registered.
  /// - `not_connected`: the object is not connected.
  /// - `bad_descriptor`: the object has been moved from.
  template <class = void>  // Makes `{pointer, size}` select the `mutable_buffer` overload.
  [[nodiscard]] grant expose(boost::asio::const_buffer memory, remote_access rights) {
    return detail::expose_memory(handle_, memory, rights);
  }

  /// Opens read-only `memory` to remote access, and returns a `grant` for it. Any holder of the grant's ticket may read
  /// the memory. The memory must outlive the grant. Peers are served whenever the `io_context` runs, but a grant alone
  /// does not keep it running. Destroying the grant revokes it. Revoking a grant of a `msg_endpoint` closes the
  /// connection.
  /// @param[out] ec On a failure, the grant is empty, and `ec` is one of these:
  /// - `invalid_argument`: `rights` is `none`, or includes `write`.
  /// - `fault`: the memory is not mapped with the access that `rights` needs.
  /// - `no_memory`: the memory cannot be registered.
  /// - `not_connected`: the object is not connected.
  /// - `bad_descriptor`: the object has been moved from.
  template <class = void>  // Makes `{pointer, size}` select the `mutable_buffer` overload.
  [[nodiscard]] grant expose(boost::asio::const_buffer memory, remote_access rights, error_code& ec) {
    return detail::expose_memory(handle_, memory, rights, &ec);
  }

  /// Writes `buffers`, of any size, into the peer's memory at `offset` in `target`.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. Success means that the peer has the data, so it is visible when anything that is
  /// sent afterwards arrives. After an error the size is 0, and any part of the data may have been written.
  /// @par Errors
  /// - `access_denied`: the ticket lacks the write right, or the range is outside the ticket. Nothing is sent.
  /// - `fault`: the buffers hold 64 KiB or more, and cannot all be read. Nothing is sent.
  /// - `not_connected` or `bad_descriptor`: the object has not been connected, or has been closed.
  /// @par Errors of a channel or stream
  /// - `access_denied`: the grant has been revoked, or belongs to another fabric. The connection stays usable.
  /// - `broken_pipe`: the peer has closed.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// @par Errors of a msg_endpoint
  /// - `access_denied` on verbs, or `eof` on tcp: the target denied the access. The connection ends.
  /// - `eof`: the peer has disconnected, for any reason.
  /// - `broken_pipe`: an `async_shutdown` is in progress.
  /// - `no_memory`: local memory cannot be registered.
  /// @par Cancellation on a channel or stream
  /// All cancellation types work, and the connection stays usable. Any part of a cancelled put may have been written.
  /// If the peer has stopped responding, the put may still take effect when the peer resumes, but not after a later
  /// put, send, write or `async_fence` on this connection. A cancelled transfer ends within 100 ms.
  /// @par Cancellation on a msg_endpoint
  /// While the put is still queued, all cancellation types work, and the connection stays open. Once it has been posted
  /// to the provider, only a terminal cancellation works, and that closes the connection.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs. The ticket is copied before the call returns.
  template <detail::const_buffers Buffers, detail::put_token Token = boost::asio::deferred_t>
  auto async_put(const Buffers& buffers, const ticket& target, std::uint64_t offset, Token&& token = {}) {
    return handle_.template launch<detail::rma_op>(std::forward<Token>(token), detail::make_put(target, offset),
                                                   buffers);
  }

  /// Writes ranges of `buffer` into the peer's memory, as one operation. Each `extent` has an offset in `buffer`, an
  /// offset in `target`, and a size. If extents overlap in `target`, each byte there may come from any one of them.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The size is the total of the extents, or 0 after an error.
  /// @par Errors
  /// - `invalid_argument`: an extent is outside the buffer, or there are more than `max_extents`. Nothing is sent.
  /// - `access_denied`: an extent is outside the ticket. Nothing is sent.
  /// - Any error of the `async_put` overload that takes an offset.
  /// @par Cancellation on a channel or stream
  /// All cancellation types work, and the connection stays usable. Any part of a cancelled put may have been written.
  /// If the peer has stopped responding, the put may still take effect when the peer resumes, but not after a later
  /// put, send, write or `async_fence` on this connection. A cancelled transfer ends within 100 ms.
  /// @par Cancellation on a msg_endpoint
  /// While the put is still queued, all cancellation types work, and the connection stays open. Once it has been posted
  /// to the provider, only a terminal cancellation works, and that closes the connection.
  /// @par Buffers
  /// The buffer and the extents must stay valid until the handler runs. The ticket is copied before the call returns.
  template <detail::put_token Token = boost::asio::deferred_t>
  auto async_put(boost::asio::const_buffer buffer, const ticket& target, std::span<const extent> extents,
                 Token&& token = {}) {
    return handle_.template launch<detail::rma_op>(std::forward<Token>(token), detail::make_put(target, extents),
                                                   buffer);
  }

  /// As the `async_put` overload that takes an offset, and passes `notification` to the owner of the grant when all the
  /// data is in its memory. See `grant::async_wait_notification`. The put may be empty. It waits while the grant has
  /// `max_unread_notifications`.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. After a success, the notification is delivered as a sent message is, and before
  /// any later message. A put notifies at most once. One that fails, or is cancelled late, may still have notified.
  /// @par Errors
  /// - `operation_not_supported`: this is a `msg_endpoint`, or the ticket is raw. Nothing is sent.
  /// - Any error of the overload without a notification, whose rules for cancellation and buffers also apply.
  template <detail::const_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_put(const Buffers& buffers, const ticket& target, std::uint64_t offset, put_notification notification,
                 Token&& token = {}) {
    return handle_.template launch<detail::rma_op>(std::forward<Token>(token),
                                                   detail::make_put(target, offset, notification.value), buffers);
  }

  /// As the `async_put` overload that takes extents, and passes `notification` to the owner of the grant when all the
  /// data is in its memory. See `grant::async_wait_notification`. The put may be empty. It waits while the grant has
  /// `max_unread_notifications`.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. After a success, the notification is delivered as a sent message is, and before
  /// any later message. A put notifies at most once. One that fails, or is cancelled late, may still have notified.
  /// @par Errors
  /// - `operation_not_supported`: this is a `msg_endpoint`, or the ticket is raw. Nothing is sent.
  /// - Any error of the overload without a notification, whose rules for cancellation and buffers also apply.
  template <class Token = boost::asio::deferred_t>
  auto async_put(boost::asio::const_buffer buffer, const ticket& target, std::span<const extent> extents,
                 put_notification notification, Token&& token = {}) {
    return handle_.template launch<detail::rma_op>(std::forward<Token>(token),
                                                   detail::make_put(target, extents, notification.value), buffer);
  }

  /// Fills `buffers` from the peer's memory at `offset` in `source`.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. After an error the size is 0, and the contents of the buffers are unspecified.
  /// @par Errors
  /// - `access_denied`: the ticket lacks the read right, or the range is outside the ticket. Nothing is sent.
  /// - `fault`: the buffers hold 64 KiB or more, and cannot all be written. Nothing is sent.
  /// - `not_connected` or `bad_descriptor`: the object has not been connected, or has been closed.
  /// @par Errors of a channel or stream
  /// - `access_denied`: the grant has been revoked, or belongs to another fabric. The connection stays usable.
  /// - `broken_pipe`: the peer has closed.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// @par Errors of a msg_endpoint
  /// - `access_denied` on verbs, or `eof` on tcp: the target denied the access. The connection ends.
  /// - `eof`: the peer has disconnected, for any reason.
  /// - `broken_pipe`: an `async_shutdown` is in progress.
  /// - `no_memory`: local memory cannot be registered.
  /// @par Cancellation on a channel or stream
  /// All cancellation types work, and the connection stays usable. A cancelled transfer ends within 100 ms.
  /// @par Cancellation on a msg_endpoint
  /// While the get is still queued, all cancellation types work, and the connection stays open. Once it has been posted
  /// to the provider, only a terminal cancellation works, and that closes the connection.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs. The ticket is copied before the call returns.
  template <detail::mutable_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_get(const Buffers& buffers, const ticket& source, std::uint64_t offset, Token&& token = {}) {
    return handle_.template launch<detail::rma_op>(std::forward<Token>(token), detail::make_get(source, offset),
                                                   buffers);
  }

  /// Fills ranges of `buffer` from the peer's memory, as one operation. Each `extent` has an offset in `buffer`, an
  /// offset in `source`, and a size. If extents overlap in `buffer`, each byte there may come from any one of them.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The size is the total of the extents, or 0 after an error.
  /// @par Errors
  /// - `invalid_argument`: an extent is outside the buffer, or there are more than `max_extents`. Nothing is sent.
  /// - `access_denied`: an extent is outside the ticket. Nothing is sent.
  /// - Any error of the `async_get` overload that takes an offset.
  /// @par Cancellation on a channel or stream
  /// All cancellation types work, and the connection stays usable. A cancelled transfer ends within 100 ms.
  /// @par Cancellation on a msg_endpoint
  /// While the get is still queued, all cancellation types work, and the connection stays open. Once it has been posted
  /// to the provider, only a terminal cancellation works, and that closes the connection.
  /// @par Buffers
  /// The buffer and the extents must stay valid until the handler runs. The ticket is copied before the call returns.
  template <class Token = boost::asio::deferred_t>
  auto async_get(boost::asio::mutable_buffer buffer, const ticket& source, std::span<const extent> extents,
                 Token&& token = {}) {
    return handle_.template launch<detail::rma_op>(std::forward<Token>(token), detail::make_get(source, extents),
                                                   buffer);
  }

  /// Atomically adds `addend` to the 8 bytes at `offset` in `target`, which needs the read and write rights.
  ///
  /// @par Completion signature
  /// `void(error_code, std::uint64_t)`. The second argument is the value before the addition.
  /// @par Errors
  /// - `access_denied`: the ticket lacks a right, or the range is outside the ticket. Nothing is sent.
  /// - `invalid_argument`: the bytes are not 8-byte aligned in the owner's memory.
  /// - `not_connected` or `bad_descriptor`: the object has not been connected, or has been closed.
  /// @par Errors of a channel or stream
  /// - `access_denied`: the grant has been revoked, or belongs to another fabric. The connection stays usable.
  /// - `operation_not_supported`: the ticket came from `ticket::from_raw`.
  /// - `broken_pipe`: the peer has closed.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// @par Errors of a msg_endpoint
  /// - `access_denied` on verbs, or `eof` on tcp: the target denied the access. The connection ends.
  /// - `operation_not_supported`: `limits().atomics` is false.
  /// - `eof`: the peer has disconnected, for any reason.
  /// - `broken_pipe`: an `async_shutdown` is in progress.
  /// - `no_memory`: local memory cannot be registered.
  /// @par Cancellation on a channel or stream
  /// All cancellation types work, and the connection stays usable. A cancelled atomic may have been applied.
  /// @par Cancellation on a msg_endpoint
  /// While the atomic is still queued, all cancellation types work, and the connection stays open. Once it has been
  /// posted to the provider, only a terminal cancellation works, and that closes the connection. A cancelled atomic may
  /// have been applied.
  /// @par Buffers
  /// The operation uses no buffer of the caller. The ticket is copied before the call returns.
  template <class Token = boost::asio::deferred_t>
  auto async_fetch_add(const ticket& target, std::uint64_t offset, std::uint64_t addend, Token&& token = {}) {
    return handle_.template launch<detail::atomic_op>(std::forward<Token>(token),
                                                      detail::make_fetch_add(target, offset, addend));
  }

  /// Atomically replaces the 8 bytes at `offset` in `target` with `desired`, if they equal `expected`. `target` needs
  /// the read and write rights.
  ///
  /// @par Completion signature
  /// `void(error_code, std::uint64_t)`. The second argument is the previous value, which equals `expected` on a swap.
  /// @par Errors
  /// - `access_denied`: the ticket lacks a right, or the range is outside the ticket. Nothing is sent.
  /// - `invalid_argument`: the bytes are not 8-byte aligned in the owner's memory.
  /// - `not_connected` or `bad_descriptor`: the object has not been connected, or has been closed.
  /// @par Errors of a channel or stream
  /// - `access_denied`: the grant has been revoked, or belongs to another fabric. The connection stays usable.
  /// - `operation_not_supported`: the ticket came from `ticket::from_raw`.
  /// - `broken_pipe`: the peer has closed.
  /// - `connection_reset` or `timed_out`: the peer has died, or has been silent for `channel_options::peer_timeout`.
  /// @par Errors of a msg_endpoint
  /// - `access_denied` on verbs, or `eof` on tcp: the target denied the access. The connection ends.
  /// - `operation_not_supported`: `limits().atomics` is false.
  /// - `eof`: the peer has disconnected, for any reason.
  /// - `broken_pipe`: an `async_shutdown` is in progress.
  /// - `no_memory`: local memory cannot be registered.
  /// @par Cancellation on a channel or stream
  /// All cancellation types work, and the connection stays usable. A cancelled atomic may have been applied.
  /// @par Cancellation on a msg_endpoint
  /// While the atomic is still queued, all cancellation types work, and the connection stays open. Once it has been
  /// posted to the provider, only a terminal cancellation works, and that closes the connection. A cancelled atomic may
  /// have been applied.
  /// @par Buffers
  /// The operation uses no buffer of the caller. The ticket is copied before the call returns.
  template <class Token = boost::asio::deferred_t>
  auto async_compare_swap(const ticket& target, std::uint64_t offset, std::uint64_t expected, std::uint64_t desired,
                          Token&& token = {}) {
    return handle_.template launch<detail::atomic_op>(std::forward<Token>(token),
                                                      detail::make_compare_swap(target, offset, expected, desired));
  }

  /// Cancels all pending operations, as a terminal cancellation of each would. A channel or stream stays usable. A
  /// `msg_endpoint` closes if a transfer is pending.
  void cancel() { handle_.cancel(); }

  /// Cancels all pending operations, as a terminal cancellation of each would. A channel or stream stays usable. A
  /// `msg_endpoint` closes if a transfer is pending.
  /// @param[out] ec Always cleared. This overload exists for compatibility with sockets.
  void cancel(error_code& ec) { handle_.cancel(ec); }

  /// Closes the connection. Pending operations complete with `operation_aborted`. Later operations, except a connect,
  /// fail with `bad_descriptor`. On a channel or stream, a large transfer ends within 100 ms, and completed sends and
  /// writes are still delivered, for up to `channel_options::linger`.
  void close() noexcept { handle_.close(); }

  /// Closes the connection. Pending operations complete with `operation_aborted`. Later operations, except a connect,
  /// fail with `bad_descriptor`. On a channel or stream, a large transfer ends within 100 ms, and completed sends and
  /// writes are still delivered, for up to `channel_options::linger`.
  /// @param[out] ec Always cleared. This overload exists for compatibility with sockets.
  void close(error_code& ec) noexcept { handle_.close(ec); }

  /// Returns whether the object is connecting or connected. As with a socket, the peer's orderly close leaves a channel
  /// or stream open.
  [[nodiscard]] bool is_open() const { return handle_.query(&Core::is_open); }

  /// Returns the local address, which stays readable after the connection has ended. It is empty if the object has
  /// never been connected. With several rails (connections), it is the address of the first rail that connected.
  [[nodiscard]] address local_address() const { return handle_.local_address(); }

  /// Returns the peer's address, which stays readable after the connection has ended. It is empty if the object has
  /// never been connected. With several rails (connections), it is the address of the first rail that connected.
  [[nodiscard]] address remote_address() const { return detail::access::make<address>(get_info().remote); }

  /// Returns the name of the connection's provider, such as `verbs` or `tcp`. It stays readable after the connection
  /// has ended.
  [[nodiscard]] std::string provider() const { return get_info().provider; }

  /// Returns the name of the connection's NIC port: an RDMA device or a network interface. It stays readable after the
  /// connection has ended.
  [[nodiscard]] std::string domain() const { return get_info().nic; }

  /// Returns the connection's limits and capabilities. They stay readable after the connection has ended.
  [[nodiscard]] weft::limits limits() const { return get_info().limits; }

  /// Returns a description of the latest failure, with a fix if one is known. The text is safe to print, and stays
  /// readable after the connection has ended.
  [[nodiscard]] std::string error_text() const { return get_info().error_text; }

  /// Returns the traffic counters since construction.
  [[nodiscard]] traffic_stats stats() const { return handle_.query(&Core::stats); }

 protected:
  friend detail::access;

  basic_connection(const fabric& fabric, executor_type executor, std::shared_ptr<Core> core)
      : handle_(fabric, std::move(executor), std::move(core)) {}
  basic_connection(basic_connection&&) noexcept = default;
  basic_connection& operator=(basic_connection&&) noexcept = default;
  ~basic_connection() = default;

  detail::io_handle<Core> handle_;

 private:
  [[nodiscard]] detail::connection_info get_info() const { return handle_.query(&Core::get_connection_info); }
};

}  // namespace weft
