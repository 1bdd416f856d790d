#pragma once

#include <weft/address.hpp>
#include <weft/detail/io_handle.hpp>
#include <weft/detail/rdm_operations.hpp>
#include <weft/extent.hpp>
#include <weft/fabric.hpp>
#include <weft/grant.hpp>
#include <weft/limits.hpp>
#include <weft/match.hpp>
#include <weft/peer.hpp>
#include <weft/rdm_options.hpp>
#include <weft/stats.hpp>
#include <weft/ticket.hpp>

#include <boost/asio/buffer.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

namespace weft {

/// A connectionless endpoint for tagged messages and remote access. It serves many peers, which may start in any order.
/// By default it is a listener with a channel to each peer; see `rdm_options::introductions`.
///
/// A dead peer is indistinguishable from one that has not started, so limit each wait with `with_timeout`. One peer's
/// messages match in the order in which they were sent.
///
/// @par Errors of every operation
/// - `invalid_argument`: the peer is empty, or belongs to another endpoint.
/// - `not_connected`: the peer has been removed.
/// - `connection_reset`: the peer left or restarted during the transfer.
/// - `error::authentication_failed`: the TLS handshake has failed, or the peer has another identity than it first had.
/// - `fault`: the buffers have 64 KiB or more, and cannot be accessed.
/// - `no_memory`: memory cannot be allocated or registered.
/// - `connection_aborted`: on shm without introductions, a peer was killed while it wrote to this endpoint's queue. The
///   endpoint is closed.
/// - `bad_descriptor`: the endpoint has been closed.
///
/// @par Cancelling a transfer
/// With introductions, all cancellation types work as on a `channel`, and leave the endpoint usable. Without them, a
/// transfer that is in progress supports only terminal cancellation, and may still take effect. If
/// `rdm_options::zero_copy` is set and the provider holds the caller's buffers, that closes the endpoint.
///
/// @par Errors of every constructor
/// - `address_in_use`: the port or the name is already bound.
/// - `EADDRNOTAVAIL`: the address is not local.
/// - `error::no_provider`: no provider can open the endpoint.
/// - `invalid_argument`: an option is out of range, or the address is not of a kind that the endpoint can have.
/// - `operation_not_supported`: the provider does not support the request, or not safely in this version.
///
/// @par Thread safety
/// Distinct objects: safe. Shared objects: unsafe.
class rdm_endpoint {
 public:
  /// The type of the executor for handlers that have no associated executor.
  using executor_type = boost::asio::any_io_executor;

  /// The type of the underlying libfabric endpoint.
  using native_handle_type = fid_ep*;

  /// Opens an endpoint on `local`. Port 0 selects a free port, and `0.0.0.0` or `::` serves every interface.
  /// @throws setup_error With an error of every constructor, which `rdm_endpoint` lists.
  rdm_endpoint(const fabric& fabric, const address& local, const rdm_options& options = {})
      : rdm_endpoint(fabric, fabric.get_executor(), local, options) {}

  /// Opens an endpoint on `local`. Port 0 selects a free port, and `0.0.0.0` or `::` serves every interface. Handlers
  /// with no associated executor run on `executor`, such as a strand.
  /// @throws setup_error With an error of every constructor, which `rdm_endpoint` lists.
  rdm_endpoint(const fabric& fabric, executor_type executor, const address& local, const rdm_options& options = {})
      : handle_(fabric, std::move(executor),
                detail::invoke_or_throw([&] { return make_core(fabric, detail::access::value(local), options); })) {}

  /// Opens an endpoint on a free port of one of the fabric's interfaces, preferably that of the default route. With
  /// `rdm_options::introductions`, the first `add_peer` rebinds it to the interface that routes to that peer, unless
  /// `local_address` or `expose` has been called. Without introductions, a provider that has no IP addresses chooses
  /// the address itself.
  /// @throws setup_error With an error of every constructor, which `rdm_endpoint` lists.
  explicit rdm_endpoint(const fabric& fabric, const rdm_options& options = {})
      : rdm_endpoint(fabric, fabric.get_executor(), options) {}

  /// Opens an endpoint on a free port of one of the fabric's interfaces.
  /// Handlers with no associated executor run on `executor`, such as a strand.
  /// @throws setup_error With an error of every constructor, which `rdm_endpoint` lists.
  rdm_endpoint(const fabric& fabric, executor_type executor, const rdm_options& options = {})
      : handle_(fabric, std::move(executor), detail::invoke_or_throw([&] { return make_core(fabric, {}, options); })) {}

  /// Opens an endpoint on `local`. Port 0 selects a free port, and `0.0.0.0` or `::` serves every interface. It has the
  /// default options.
  /// @param[out] ec On a failure, the endpoint is closed, and `ec` is an error that `rdm_endpoint` lists.
  rdm_endpoint(const fabric& fabric, const address& local, error_code& ec)
      : rdm_endpoint(fabric, local, rdm_options(), ec) {}

  /// Opens an endpoint on `local`. Port 0 selects a free port, and `0.0.0.0` or `::` serves every interface.
  /// @param[out] ec On a failure, the endpoint is closed, and `ec` is an error that `rdm_endpoint` lists.
  rdm_endpoint(const fabric& fabric, const address& local, const rdm_options& options, error_code& ec)
      : rdm_endpoint(fabric, fabric.get_executor(), local, options, ec) {}

  /// Opens an endpoint on `local`. Port 0 selects a free port, and `0.0.0.0` or `::` serves every interface. Handlers
  /// with no associated executor run on `executor`, such as a strand.
  /// @param[out] ec On a failure, the endpoint is closed, and `ec` is an error that `rdm_endpoint` lists.
  rdm_endpoint(const fabric& fabric, executor_type executor, const address& local, const rdm_options& options,
               error_code& ec)
      : handle_(fabric, std::move(executor), detail::invoke_or_set_error(ec, [&] {
                  return make_core(fabric, detail::access::value(local), options);
                })) {}

  /// Opens an endpoint on a free port of one of the fabric's interfaces.
  /// @param[out] ec On a failure, the endpoint is closed, and `ec` is an error that `rdm_endpoint` lists.
  rdm_endpoint(const fabric& fabric, const rdm_options& options, error_code& ec)
      : rdm_endpoint(fabric, fabric.get_executor(), options, ec) {}

  /// Opens an endpoint on a free port of one of the fabric's interfaces.
  /// Handlers with no associated executor run on `executor`, such as a strand.
  /// @param[out] ec On a failure, the endpoint is closed, and `ec` is an error that `rdm_endpoint` lists.
  rdm_endpoint(const fabric& fabric, executor_type executor, const rdm_options& options, error_code& ec)
      : handle_(fabric, std::move(executor),
                detail::invoke_or_set_error(ec, [&] { return make_core(fabric, {}, options); })) {}

  /// Moves the address, the peers and the pending operations from `other`. `other` keeps its executor, but its
  /// operations fail with `bad_descriptor`.
  rdm_endpoint(rdm_endpoint&& other) noexcept = default;

  /// Closes this endpoint, then moves the address, the peers and the pending operations from `other`.
  rdm_endpoint& operator=(rdm_endpoint&& other) noexcept = default;

  /// Closes the endpoint, which aborts its pending operations.
  ~rdm_endpoint() = default;

  /// Returns the executor for handlers that have no associated executor.
  [[nodiscard]] executor_type get_executor() const noexcept { return handle_.get_executor(); }

  /// Returns the fabric that the endpoint belongs to.
  [[nodiscard]] const fabric& get_fabric() const noexcept { return handle_.get_fabric(); }

  /// Returns the peer at `peer_address`, and keeps it until `remove_peer`. The peer need not have started, and nothing
  /// is sent. If the address has a host name, the call blocks to resolve it.
  /// @throws setup_error The code is one of these:
  /// - `host_not_found`: the host name is unknown.
  /// - `invalid_argument`: this endpoint cannot reach such an address.
  /// - `bad_descriptor`: the endpoint has been closed.
  [[nodiscard]] peer add_peer(const address& peer_address) {
    return detail::invoke_or_throw([&] { return make_peer(peer_address); });
  }

  /// Returns the peer at `peer_address`, and keeps it until `remove_peer`. The peer need not have started, and nothing
  /// is sent. If the address has a host name, the call blocks to resolve it.
  /// @param[out] ec On a failure, the peer is empty, and `ec` is one of these:
  /// - `host_not_found`: the host name is unknown.
  /// - `invalid_argument`: this endpoint cannot reach such an address.
  /// - `bad_descriptor`: the endpoint has been closed.
  [[nodiscard]] peer add_peer(const address& peer_address, error_code& ec) {
    return detail::invoke_or_set_error(ec, [&] { return make_peer(peer_address); });
  }

  /// Removes the peer `target`, which observes that this endpoint has left. Pending operations that name the peer
  /// complete with `operation_aborted`, except for transfers that are in progress with `rdm_options::zero_copy`. Until
  /// the peer is added again or joins again by itself, later operations that name it fail with `not_connected`.
  void remove_peer(const peer& target) {
    if (handle_.core()) handle_.core()->remove_peer(detail::access::value(target));
  }

  /// Sends `buffers`, of any size, to `destination` as one tagged message. If the peer has not started, or has too many
  /// unread messages, the send waits. If the message is above 256 KiB, or above an eighth of the peer's
  /// `rdm_options::receive_window`, the send also waits for the matching receive.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. Success means that the message has been transmitted, not that the peer has it.
  /// @par Errors
  /// - `message_size`: `rdm_options::introductions` is false, and the message is longer than
  ///   `limits().max_message_size`.
  /// - The errors of every operation, which `rdm_endpoint` lists.
  /// @par Cancellation
  /// See `rdm_endpoint`. The message arrives whole or not at all. With introductions, it arrives only if the send
  /// succeeds.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs.
  template <detail::const_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_send_to(const Buffers& buffers, const peer& destination, std::uint64_t tag, Token&& token = {}) {
    return handle_.launch<detail::sized_op<detail::tagged_transfer>>(
        std::forward<Token>(token),
        detail::tagged_starter<detail::transfer::opcode::send>{tag, 0, detail::access::value(destination)}, buffers);
  }

  /// Receives the oldest message that matches `filter` into `buffers`.
  ///
  /// @par Completion signature
  /// `void(error_code, envelope)`. The envelope gives the message's size, tag and sender.
  /// @par Errors
  /// - `message_size`: the message is longer than the buffers. With `rdm_options::introductions`, it stays queued, and
  ///   the envelope describes it. Without them, it is dropped.
  /// - `connection_reset`: `rdm_options::introductions` is false, and the sender disconnected in the middle of the
  ///   message.
  /// - `operation_not_supported`: `rdm_options::introductions` is false, and the provider would mishandle the tag mask
  ///   of `filter`.
  /// - The errors of every operation, which `rdm_endpoint` lists.
  /// @par Cancellation
  /// See `rdm_endpoint`. With introductions, a receive that completes with `operation_aborted` leaves its message
  /// queued.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs.
  template <detail::mutable_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_receive_from(const Buffers& buffers, const match& filter, Token&& token = {}) {
    return handle_.launch<detail::envelope_op>(std::forward<Token>(token), detail::make_receive(filter), buffers);
  }

  /// Receives the oldest message that matches `filter` into memory that weft allocates.
  ///
  /// @par Completion signature
  /// `void(error_code, envelope, message)`
  /// @par Errors
  /// - `message_size`: the message is longer than `rdm_options::max_message_size`. It stays queued, and the envelope
  ///   describes it.
  /// - `operation_not_supported`: `rdm_options::introductions` is false.
  /// - The errors of every operation, which `rdm_endpoint` lists.
  /// @par Cancellation
  /// All cancellation types work, and leave the message queued.
  template <detail::token Token = boost::asio::deferred_t>
  auto async_receive_from(const match& filter, Token&& token = {}) {
    return handle_.launch<detail::owned_envelope_op>(std::forward<Token>(token), detail::make_receive(filter));
  }

  /// Waits until all earlier sends to `destination` have reached its endpoint.
  ///
  /// @par Completion signature
  /// `void(error_code)`
  /// @par Errors
  /// - `operation_not_supported`: `rdm_options::introductions` is false.
  /// - The errors of every operation, which `rdm_endpoint` lists.
  /// @par Cancellation
  /// All cancellation types work.
  template <class Token = boost::asio::deferred_t>
  auto async_flush(const peer& destination, Token&& token = {}) {
    return handle_.launch<detail::status_op<detail::tagged_transfer>>(
        std::forward<Token>(token),
        detail::tagged_starter<detail::transfer::opcode::fence>{0, 0, detail::access::value(destination)});
  }

  /// Waits until a peer joins, restarts or leaves. The endpoint keeps the latest 4096 events that have not been read.
  ///
  /// @par Completion signature
  /// `void(error_code, peer_event)`
  /// @par Errors
  /// - `operation_not_supported`: `rdm_options::introductions` is false.
  /// - The errors of every operation, which `rdm_endpoint` lists.
  /// @par Cancellation
  /// All cancellation types work.
  template <class Token = boost::asio::deferred_t>
  auto async_next_event(Token&& token = {}) {
    return handle_.launch<detail::event_op>(
        std::forward<Token>(token), [](detail::rdm_core& core, detail::event_operation& op) { core.await_event(op); });
  }

  /// Opens `memory` to remote access, and returns a `grant` for it. Any holder of the grant's ticket may read or write
  /// the memory, as `rights` allows. With introductions, the memory is safe to free once the grant has been revoked or
  /// destroyed. Without them, that stops only new accesses. Closing the endpoint revokes its grants.
  /// @throws setup_error The code is one of these:
  /// - `invalid_argument`: `rights` is `none`.
  /// - `no_memory`: the memory cannot be registered.
  /// - `bad_descriptor`: the endpoint has been closed.
  [[nodiscard]] grant expose(boost::asio::mutable_buffer memory, remote_access rights) {
    return detail::expose_memory(handle_, memory, rights);
  }

  /// Opens `memory` to remote access, and returns a `grant` for it. Any holder of the grant's ticket may read or write
  /// the memory, as `rights` allows. With introductions, the memory is safe to free once the grant has been revoked or
  /// destroyed. Without them, that stops only new accesses. Closing the endpoint revokes its grants.
  /// @param[out] ec On a failure, the grant is empty, and `ec` is one of these:
  /// - `invalid_argument`: `rights` is `none`.
  /// - `no_memory`: the memory cannot be registered.
  /// - `bad_descriptor`: the endpoint has been closed.
  [[nodiscard]] grant expose(boost::asio::mutable_buffer memory, remote_access rights, error_code& ec) {
    return detail::expose_memory(handle_, memory, rights, &ec);
  }

  /// Opens read-only `memory` to remote access, and returns a `grant` for it. Any holder of the grant's ticket may read
  /// the memory. With introductions, the memory is safe to free once the grant has been revoked or
  /// destroyed. Without them, that stops only new accesses. Closing the endpoint revokes its grants.
  /// @throws setup_error The code is one of these:
  /// - `invalid_argument`: `rights` is `none`, or includes `write`.
  /// - `no_memory`: the memory cannot be registered.
  /// - `bad_descriptor`: the endpoint has been closed.
  template <class = void>  // Makes `{pointer, size}` select the `mutable_buffer` overload.
  [[nodiscard]] grant expose(boost::asio::const_buffer memory, remote_access rights) {
    return detail::expose_memory(handle_, memory, rights);
  }

  /// Opens read-only `memory` to remote access, and returns a `grant` for it. Any holder of the grant's ticket may read
  /// the memory. With introductions, the memory is safe to free once the grant has been revoked or
  /// destroyed. Without them, that stops only new accesses. Closing the endpoint revokes its grants.
  /// @param[out] ec On a failure, the grant is empty, and `ec` is one of these:
  /// - `invalid_argument`: `rights` is `none`, or includes `write`.
  /// - `no_memory`: the memory cannot be registered.
  /// - `bad_descriptor`: the endpoint has been closed.
  template <class = void>  // Makes `{pointer, size}` select the `mutable_buffer` overload.
  [[nodiscard]] grant expose(boost::asio::const_buffer memory, remote_access rights, error_code& ec) {
    return detail::expose_memory(handle_, memory, rights, &ec);
  }

  /// Writes `buffers`, of any size, into the memory of `owner` at `offset` in the ticket.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. Success means that the peer has the data. After an error the size is 0, and any
  /// part of the data may have been written.
  /// @par Errors
  /// - `access_denied`: the ticket lacks the write right, the range is outside the ticket, or the grant has been
  ///   revoked. With `rdm_options::introductions`, a ticket that `owner` did not issue, or issued before it restarted,
  ///   is denied too.
  /// - The errors of every operation, which `rdm_endpoint` lists.
  /// @par Cancellation
  /// See `rdm_endpoint`. Any part of a cancelled put may have taken effect.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs. The ticket is copied before the call returns.
  template <detail::const_buffers Buffers, detail::put_token Token = boost::asio::deferred_t>
  auto async_put(const Buffers& buffers, const peer& owner, const ticket& target, std::uint64_t offset,
                 Token&& token = {}) {
    return handle_.launch<detail::rma_op>(std::forward<Token>(token),
                                          detail::bind_peer(owner, detail::make_put(target, offset)), buffers);
  }

  /// Writes ranges of `buffer` into the memory of `owner`, as one operation. Each `extent` has an offset in the buffer,
  /// an offset in the ticket, and a size. If extents overlap in the ticket, each byte there may come from any one of
  /// them.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The size is the total of the extents, or 0 after an error.
  /// @par Errors
  /// - `invalid_argument`: an extent is outside the buffer, or there are more than `max_extents`. Nothing is sent.
  /// - `access_denied`: an extent is outside the ticket. Nothing is sent.
  /// - Any error of the `rdm_endpoint::async_put` overload that takes an offset.
  /// @par Cancellation
  /// See `rdm_endpoint`. Any part of a cancelled put may have taken effect.
  /// @par Buffers
  /// The buffer and the extents must stay valid until the handler runs. The ticket is copied before the call returns.
  template <detail::put_token Token = boost::asio::deferred_t>
  auto async_put(boost::asio::const_buffer buffer, const peer& owner, const ticket& target,
                 std::span<const extent> extents, Token&& token = {}) {
    return handle_.launch<detail::rma_op>(std::forward<Token>(token),
                                          detail::bind_peer(owner, detail::make_put(target, extents)), buffer);
  }

  /// As the `async_put` overload that takes an offset, and passes `notification` to the owner of the grant when all the
  /// data is in its memory. See `grant::async_wait_notification`. The put may be empty. It waits while the grant has
  /// `max_unread_notifications`.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. After a success, the notification is delivered as a sent message is, and before
  /// any later message. A put notifies at most once. One that fails, or is cancelled late, may still have notified.
  /// @par Errors
  /// - `operation_not_supported`: `rdm_options::introductions` is false, or the ticket is raw. Nothing is sent.
  /// - Any error of the overload without a notification, whose rules for cancellation and buffers also apply.
  template <detail::const_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_put(const Buffers& buffers, const peer& owner, const ticket& target, std::uint64_t offset,
                 put_notification notification, Token&& token = {}) {
    return handle_.launch<detail::rma_op>(
        std::forward<Token>(token), detail::bind_peer(owner, detail::make_put(target, offset, notification.value)),
        buffers);
  }

  /// As the `async_put` overload that takes extents, and passes `notification` to the owner of the grant when all the
  /// data is in its memory. See `grant::async_wait_notification`. The put may be empty. It waits while the grant has
  /// `max_unread_notifications`.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. After a success, the notification is delivered as a sent message is, and before
  /// any later message. A put notifies at most once. One that fails, or is cancelled late, may still have notified.
  /// @par Errors
  /// - `operation_not_supported`: `rdm_options::introductions` is false, or the ticket is raw. Nothing is sent.
  /// - Any error of the overload without a notification, whose rules for cancellation and buffers also apply.
  template <class Token = boost::asio::deferred_t>
  auto async_put(boost::asio::const_buffer buffer, const peer& owner, const ticket& target,
                 std::span<const extent> extents, put_notification notification, Token&& token = {}) {
    return handle_.launch<detail::rma_op>(
        std::forward<Token>(token), detail::bind_peer(owner, detail::make_put(target, extents, notification.value)),
        buffer);
  }

  /// Fills `buffers` from the memory of `owner` at `offset` in the ticket.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. After an error the size is 0, and the contents of the buffers are unspecified.
  /// @par Errors
  /// - `access_denied`: the ticket lacks the read right, the range is outside the ticket, or the grant has been
  ///   revoked. With `rdm_options::introductions`, a ticket that `owner` did not issue, or issued before it restarted,
  ///   is denied too.
  /// - The errors of every operation, which `rdm_endpoint` lists.
  /// @par Cancellation
  /// See `rdm_endpoint`. Any part of a cancelled get may have taken effect.
  /// @par Buffers
  /// The buffers must stay valid until the handler runs. The ticket is copied before the call returns.
  template <detail::mutable_buffers Buffers, class Token = boost::asio::deferred_t>
  auto async_get(const Buffers& buffers, const peer& owner, const ticket& source, std::uint64_t offset,
                 Token&& token = {}) {
    return handle_.launch<detail::rma_op>(std::forward<Token>(token),
                                          detail::bind_peer(owner, detail::make_get(source, offset)), buffers);
  }

  /// Fills ranges of `buffer` from the memory of `owner`, as one operation. Each `extent` has an offset in the buffer,
  /// an offset in the ticket, and a size. If extents overlap in the buffer, each byte there may come from any one of
  /// them.
  ///
  /// @par Completion signature
  /// `void(error_code, std::size_t)`. The size is the total of the extents, or 0 after an error.
  /// @par Errors
  /// - `invalid_argument`: an extent is outside the buffer, or there are more than `max_extents`. Nothing is sent.
  /// - `access_denied`: an extent is outside the ticket. Nothing is sent.
  /// - Any error of the `rdm_endpoint::async_get` overload that takes an offset.
  /// @par Cancellation
  /// See `rdm_endpoint`. Any part of a cancelled get may have taken effect.
  /// @par Buffers
  /// The buffer and the extents must stay valid until the handler runs. The ticket is copied before the call returns.
  template <class Token = boost::asio::deferred_t>
  auto async_get(boost::asio::mutable_buffer buffer, const peer& owner, const ticket& source,
                 std::span<const extent> extents, Token&& token = {}) {
    return handle_.launch<detail::rma_op>(std::forward<Token>(token),
                                          detail::bind_peer(owner, detail::make_get(source, extents)), buffer);
  }

  /// Atomically adds `addend` to the 8 bytes at `offset` in `target`, which needs the read and write rights.
  ///
  /// @par Completion signature
  /// `void(error_code, std::uint64_t)`. The second argument is the value before the addition.
  /// @par Errors
  /// - `access_denied`: the ticket lacks a right, the range is outside the ticket, or the grant has been revoked. With
  ///   `rdm_options::introductions`, a ticket that `owner` did not issue, or issued before it restarted, is denied too.
  /// - `invalid_argument`: the bytes are not 8-byte aligned in the owner's memory.
  /// - `operation_not_supported`: `limits().atomics` is false or, with introductions, the ticket came from
  ///   `ticket::from_raw`.
  /// - The errors of every operation, which `rdm_endpoint` lists.
  /// @par Cancellation
  /// See `rdm_endpoint`. A cancelled atomic may still take effect.
  /// @par Buffers
  /// The operation uses no buffer of the caller. The ticket is copied before the call returns.
  template <class Token = boost::asio::deferred_t>
  auto async_fetch_add(const peer& owner, const ticket& target, std::uint64_t offset, std::uint64_t addend,
                       Token&& token = {}) {
    return handle_.launch<detail::atomic_op>(std::forward<Token>(token),
                                             detail::bind_peer(owner, detail::make_fetch_add(target, offset, addend)));
  }

  /// Atomically replaces the 8 bytes at `offset` in `target` with `desired`, if they equal `expected`. `target` needs
  /// the read and write rights.
  ///
  /// @par Completion signature
  /// `void(error_code, std::uint64_t)`. The second argument is the previous value, which equals `expected` on a swap.
  /// @par Errors
  /// - `access_denied`: the ticket lacks a right, the range is outside the ticket, or the grant has been revoked. With
  ///   `rdm_options::introductions`, a ticket that `owner` did not issue, or issued before it restarted, is denied too.
  /// - `invalid_argument`: the bytes are not 8-byte aligned in the owner's memory.
  /// - `operation_not_supported`: `limits().atomics` is false or, with introductions, the ticket came from
  ///   `ticket::from_raw`.
  /// - The errors of every operation, which `rdm_endpoint` lists.
  /// @par Cancellation
  /// See `rdm_endpoint`. A cancelled atomic may still take effect.
  /// @par Buffers
  /// The operation uses no buffer of the caller. The ticket is copied before the call returns.
  template <class Token = boost::asio::deferred_t>
  auto async_compare_swap(const peer& owner, const ticket& target, std::uint64_t offset, std::uint64_t expected,
                          std::uint64_t desired, Token&& token = {}) {
    return handle_.launch<detail::atomic_op>(
        std::forward<Token>(token),
        detail::bind_peer(owner, detail::make_compare_swap(target, offset, expected, desired)));
  }

  /// Returns whether the endpoint is open.
  [[nodiscard]] bool is_open() const { return handle_.query(&detail::rdm_core::is_open); }

  /// Cancels all pending operations, as a terminal cancellation of each would. If a transfer is in progress with
  /// `rdm_options::zero_copy`, the endpoint closes.
  void cancel() { handle_.cancel(); }

  /// Cancels all pending operations, as a terminal cancellation of each would. If a transfer is in progress with
  /// `rdm_options::zero_copy`, the endpoint closes.
  /// @param[out] ec Always cleared. This overload exists for compatibility with sockets.
  void cancel(error_code& ec) { handle_.cancel(ec); }

  /// Closes the endpoint. Pending operations complete with `operation_aborted`, and later ones fail with
  /// `bad_descriptor`. With introductions, the sends that had completed are delivered for up to `rdm_options::linger`.
  void close() noexcept { handle_.close(); }

  /// Closes the endpoint. Pending operations complete with `operation_aborted`, and later ones fail with
  /// `bad_descriptor`. With introductions, the sends that had completed are delivered for up to `rdm_options::linger`.
  /// @param[out] ec Always cleared. This overload exists for compatibility with sockets.
  void close(error_code& ec) noexcept { handle_.close(ec); }

  /// Returns the endpoint's address, with the actual port. If the endpoint has never been open, the address is empty.
  [[nodiscard]] address local_address() const { return handle_.local_address(); }

  /// Returns the name of the endpoint's provider, such as `tcp` or `shm`. With introductions, it is that of the latest
  /// channel, or at first that of the listener.
  [[nodiscard]] std::string provider() const { return get_info().provider; }

  /// Returns the name of the NIC port that goes with `provider()`: an RDMA device or a network interface.
  [[nodiscard]] std::string domain() const { return get_info().nic; }

  /// Returns the endpoint's limits and capabilities.
  [[nodiscard]] weft::limits limits() const { return get_info().limits; }

  /// Returns how many peers the endpoint keeps state for. A peer counts if `add_peer` added it, if it has joined and
  /// not left, or if operations are waiting for it.
  [[nodiscard]] std::size_t peer_count() const { return get_info().peer_count; }

  /// Returns the first subject alternative name in the certificate of `target`, or else its subject. It is empty
  /// without certificates, and before the first connection. A `peer` keeps that identity even after it has left, and
  /// never exchanges a message with another one. To accept a new identity at its address, remove the peer and add it
  /// again.
  [[nodiscard]] std::string get_peer_identity(const peer& target) const {
    const auto& core = handle_.core();
    return core ? core->get_peer_identity(detail::access::value(target)) : std::string();
  }

  /// Returns a description of the endpoint's latest failure. The text is safe to print.
  [[nodiscard]] std::string error_text() const { return get_info().error_text; }

  /// Returns the traffic counters since construction.
  [[nodiscard]] traffic_stats stats() const { return handle_.query(&detail::rdm_core::stats); }

  /// Returns libfabric's endpoint, to be used for options and queries only. With introductions, or if the endpoint is
  /// closed, the result is null.
  [[nodiscard]] native_handle_type native_handle() const { return handle_.query(&detail::rdm_core::native_handle); }

 private:
  static std::shared_ptr<detail::rdm_core> make_core(const fabric& fabric, const std::optional<detail::location>& local,
                                                     const rdm_options& options) {
    return detail::make_rdm_core(detail::access::core(fabric), local, options);
  }

  peer make_peer(const address& peer_address) {
    detail::rdm_core& core = handle_.get_core_or_throw("cannot add a peer");
    return detail::access::make<peer>(core.add_peer(detail::access::value(peer_address)));
  }

  [[nodiscard]] detail::rdm_info get_info() const { return handle_.query(&detail::rdm_core::get_info); }

  detail::io_handle<detail::rdm_core> handle_;
};

}  // namespace weft
