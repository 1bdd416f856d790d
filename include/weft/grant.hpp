#pragma once

#include <weft/detail/check_toolchain.hpp>
#include <weft/detail/core/memory_core.hpp>
#include <weft/detail/io_handle.hpp>
#include <weft/put_notification.hpp>
#include <weft/ticket.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>

namespace weft {
namespace detail {

struct notification_op : notification_operation {
  using signature = void(error_code, std::uint64_t);

  ~notification_op() {
    if (grant) grant->abandon(*this);
  }

  std::tuple<error_code, std::uint64_t> make_arguments() {
    if (grant) std::exchange(grant, nullptr)->take_notification(*this);
    return {to_error_code(result), value};
  }
};

}  // namespace detail

/// The owner's handle to memory that `expose` has opened to remote access. Peers access the memory with the grant's
/// `ticket()`, until the grant is revoked.
///
/// Destroying a grant revokes it immediately, and may be done on any thread. The effect depends on the object whose
/// `expose` issued the grant:
/// - `channel` or `stream`: its peer cannot write another byte. The connection stays open, except in the cases that
///   docs/memory.md lists under "The bulk rail".
/// - `msg_endpoint`: its peer cannot write another byte, and the connection closes.
/// - `rdm_endpoint`: as for a channel. Without introductions, new accesses fail, but an access in progress may still
/// complete.
class grant {
 public:
  using executor_type = boost::asio::any_io_executor;

  /// Constructs an empty grant, which exposes nothing.
  grant() = default;

  /// Returns whether the grant came from an `expose` that succeeded. Revoking the grant does not change the result.
  explicit operator bool() const noexcept { return handle_ && handle_->core(); }

  /// Returns the ticket that a peer needs to access the memory. If the grant is empty, the ticket has no rights.
  [[nodiscard]] weft::ticket ticket() const& {
    return *this ? detail::access::make<weft::ticket>(handle_->core()->ticket) : weft::ticket();
  }

  /// Returns the ticket of a temporary grant. This overload is deprecated, because destroying the temporary revokes the
  /// ticket before a peer can use it. Store the grant in a variable.
  [[nodiscard, deprecated("destroying this temporary grant revokes its ticket; store the grant in a variable")]]
  weft::ticket ticket() const&& {
    return ticket();
  }

  /// Returns the executor of the object that issued the grant.
  [[nodiscard]] executor_type get_executor() const noexcept {
    return handle_ ? handle_->get_executor() : executor_type();
  }

  /// Waits for the next `put_notification` that a put to this grant has carried. All of that put's data is then in the
  /// memory. Each notification is received once, in the order of arrival. While `max_unread_notifications` are unread,
  /// further puts with a notification wait.
  ///
  /// A ticket works on any connection, so the loss of one does not end the wait. Use `with_timeout`, or watch the
  /// connection with a receive.
  ///
  /// @par Completion signature
  /// `void(error_code, std::uint64_t)`
  /// @par Errors
  /// - `operation_aborted`: the wait was cancelled, the grant was destroyed, or the grant has been revoked and the
  ///   notifications that arrived before that have been received.
  /// - `bad_descriptor`: the grant has been moved from, or came from an `expose` that failed.
  /// @par Cancellation
  /// All cancellation types work, and lose no notification.
  /// @throws std::bad_optional_access The grant was default-constructed, and so has no executor.
  template <class Token = boost::asio::deferred_t>
  auto async_wait_notification(Token&& token = {}) {
    return handle_.value().launch<detail::notification_op>(
        std::forward<Token>(token),
        [](detail::grant_core& core, detail::notification_operation& op) { core.wait_notification(op); });
  }

  /// Revokes remote access to the memory. If a `channel`, `stream` or `rdm_endpoint` issued the grant, it negotiates
  /// the revocation with its peers, and stays open. A `msg_endpoint` closes. Revoking a grant a second time succeeds.
  ///
  /// @par Completion signature
  /// `void(error_code)`. Once the handler runs, the peer of the connection that issued the grant cannot write another
  /// byte. If an `rdm_endpoint` without introductions issued the grant, an access in progress may still complete.
  /// @par Errors
  /// - `operation_aborted`: the revoke was cancelled.
  /// - `bad_descriptor`: the grant has been moved from, or came from an `expose` that failed.
  /// @par Cancellation
  /// Only terminal cancellation is supported. It revokes the grant immediately, as the destructor does, so the memory
  /// is as safe as after a success.
  /// @par Buffers
  /// The exposed memory must stay valid until the handler runs. If an `rdm_endpoint` without introductions issued the
  /// grant, it must stay valid until the peers have notified your program that their accesses are complete, or the
  /// endpoint is closed.
  /// @throws std::bad_optional_access The grant was default-constructed, and so has no executor.
  template <class Token = boost::asio::deferred_t>
  auto async_revoke(Token&& token = {}) {
    return handle_.value().launch<detail::plain_op>(
        std::forward<Token>(token), [](detail::grant_core& core, detail::operation& op) { core.revoke(op); });
  }

 private:
  friend detail::access;

  grant(const fabric& fabric, executor_type executor, std::shared_ptr<detail::grant_core> core)
      : handle_(std::in_place, fabric, std::move(executor), std::move(core)) {}

  std::optional<detail::io_handle<detail::grant_core>> handle_;
};

}  // namespace weft
