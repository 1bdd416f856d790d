#pragma once

#include <weft/detail/core/channel_core.hpp>

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "channel/protocol/device_hooks.hpp"
#include "channel/protocol/frames.hpp"
#include "memory/grant_view.hpp"

namespace weft::detail::protocol {

using time_point = std::chrono::steady_clock::time_point;
using duration = time_point::duration;
inline constexpr time_point never = time_point::max();

/// A session's interface to its environment: the clock, the application and the grants. No member may call back into
/// the session.
class session_host : public completion_sink {
 public:
  virtual time_point now() = 0;
  /// Schedules one call of `session::on_timer`, replacing any earlier one.
  virtual void set_session_timer(time_point expiry_time) = 0;

  /// Called on each change of whether stopping the event loop could lose data that either side has sent.
  virtual void set_work_pending(bool is_pending) = 0;
  /// Sets the error text for an operation that is about to fail.
  virtual void set_error_text(const std::string& text) = 0;

  /// Offers the next message in place, while a receive waits for its size. If this returns true, the message is
  /// discarded and that receive keeps waiting. A peer on shared memory can modify `message` at any time.
  virtual bool try_consume(const_segment /*message*/) { return false; }

  /// Whether `size` bytes can be written to a receive's `buffers`. If not, sets the error text.
  virtual bool check_destination(std::span<const segment> /*buffers*/, std::size_t /*size*/) { return true; }

  /// Whether `buffers` have become inaccessible since their transfer began, as when a mapped file is truncated. That
  /// breaks the rail, and would break its replacement too. If so, sets the error text.
  virtual bool has_memory_fault(std::span<const segment> /*buffers*/, bool /*is_write*/) { return false; }

  /// Whether the `size` bytes of `buffers` that follow `start` now reach beyond the end of a mapped file, so that a
  /// copy would raise a signal. If so, sets the error text. Makes no system call for anonymous memory.
  virtual bool is_truncated(std::span<const segment> /*buffers*/, position /*start*/, std::size_t /*size*/) {
    return false;
  }
  /// Whether `buffers`, which have been checked, may be part of a mapped file.
  virtual bool may_map_file(std::span<const segment> /*buffers*/) { return false; }

  /// The rail has finished closing, and the session no longer references it. `cause` is `ok` unless the rail was lost.
  virtual void on_rail_closed(rail_id rail, status cause) = 0;

  /// Server only: allows a bulk rail to join on the path of `main_rail`. Returns the port that the client must dial,
  /// which is zero for that of the main rail, or nullopt if no rail can join.
  virtual std::optional<std::uint16_t> admit_bulk_rail(rail_id main_rail) = 0;
  /// Client only: starts dialling that rail; `session::attach` or `session::on_bulk_failed` follows. Returns false if
  /// that is impossible.
  virtual bool dial_bulk_rail(rail_id main_rail, std::uint16_t port) = 0;

  /// No bulk rail can be opened for now, so transfers are copied.
  virtual void on_bulk_unavailable(const std::string& /*reason*/) {}

  /// Returns nullopt if the grant is unknown or is being revoked.
  virtual std::optional<grant_view> find_grant(grant_id grant) = 0;
  /// Returns the grant whose raw ticket allows an access of `size` bytes at `start`, with that ticket's base address.
  virtual std::optional<grant_view> find_raw_grant(rma_address start, std::size_t size, remote_access required) = 0;
  /// Registers a grant that `find_grant` has found on `rail`, and returns its address. The grant must then end through
  /// `session::revoke` or `session::drop`.
  virtual std::optional<rma_address> open_grant(grant_id grant, rail_id rail) = 0;
  virtual void on_revoked(grant_id grant) = 0;

  /// How many notifications a grant that `find_grant` has found accepts, beyond the peer's unused `credit`. If none,
  /// `session::on_notification_space` follows. The grant must then end as after `open_grant`.
  virtual std::size_t request_notification_space(grant_id grant, std::size_t credit) = 0;
  virtual void push_notification(grant_id grant, std::uint64_t value) = 0;

  /// Creates the transport on first use, which sets `session_context::device`. Null if this host has none.
  virtual device_transport* get_device_transport() { return nullptr; }

  /// The server has advertised another address. `address` is not validated.
  virtual void on_port(std::string_view address) = 0;

  /// All rails are closed permanently. `cause` is `ok` after an orderly close by either side.
  virtual void on_ended(status cause, const std::string& text) = 0;

 protected:
  ~session_host() = default;
};

/// The result of the handshake.
struct negotiated_parameters {
  struct side_parameters {
    std::uint64_t window = 0;
    std::uint64_t max_message_size = 0;
    duration peer_timeout{};
    duration rail_timeout{};
  };

  framing kind = framing::messages;
  bool is_multi_rail = false;
  std::size_t packet_size = 0;
  duration linger{};
  side_parameters local;
  side_parameters peer;
  bool is_client = false;
  /// Whether packets travel in TLS records. A bulk rail must then use them too, so there is no RMA.
  bool is_encrypted = false;
};

}  // namespace weft::detail::protocol
