#pragma once

// The frames of the channel protocol. docs/protocol.md specifies them.

#include <weft/detail/core/channel_core.hpp>
#include <weft/detail/core/status.hpp>
#include <weft/detail/core/ticket_fields.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "base/assert.hpp"
#include "base/bytes.hpp"
#include "base/format.hpp"

namespace weft::detail::protocol {

/// `serial * max_paths + path_index`, with the top bit set for a bulk rail. The client assigns ids and never reuses
/// one.
enum class rail_id : std::uint32_t { none };
enum class rendezvous_id : std::uint64_t {};
enum class key_request_id : std::uint64_t {};

inline constexpr std::size_t max_paths = 8;
inline constexpr std::size_t max_pending_revocations = 64;  ///< Limit on unanswered `revoke` frames.
/// Packets after which a `packet_size` frame takes effect, since receives for those may already be posted.
inline constexpr std::size_t resize_delay = 4;

/// An initiator requests notification credit for a grant only while it has less than this.
inline constexpr std::size_t low_notification_credit = 64;
inline constexpr std::size_t max_notification_credit = 128;  ///< The credit that one request can obtain.

/// Maximum rendezvous messages in flight in one direction.
constexpr std::size_t get_max_rendezvous(framing kind) noexcept { return kind == framing::bytes ? 1 : 16; }

/// Whether a rendezvous message is claimed when its pull starts, and not when it ends. The limit bounds the copy that a
/// cancellation can cost. Above it, a round trip is a small part of the transfer time.
inline constexpr std::uint64_t max_early_claim_size = std::uint64_t{4} << 20U;
constexpr bool is_claimed_early(std::uint64_t message_size) noexcept { return message_size <= max_early_claim_size; }

/// The longest rendezvous message that may be pushed. The limit bounds the copy that a cancelled receive can cost.
inline constexpr std::uint64_t max_pushed_size = std::uint64_t{4} << 20U;

constexpr rail_id make_rail_id(std::uint32_t serial, std::size_t path) noexcept {
  return rail_id{static_cast<std::uint32_t>(serial * max_paths + path)};
}
constexpr std::size_t get_path_index(rail_id rail) noexcept { return std::to_underlying(rail) % max_paths; }

inline constexpr std::uint32_t bulk_bit = 1U << 31U;
inline constexpr std::uint32_t max_serial = bulk_bit / max_paths - 1;

constexpr rail_id make_bulk_id(std::uint32_t serial, std::size_t path) noexcept {
  return rail_id{std::to_underlying(make_rail_id(serial, path)) | bulk_bit};
}

constexpr bool is_bulk(rail_id rail) noexcept { return (std::to_underlying(rail) & bulk_bit) != 0; }

/// The window credit that a message uses. Even an empty message occupies receiver memory.
constexpr std::uint64_t get_credit_cost(std::uint64_t size) noexcept { return std::max<std::uint64_t>(size, 8); }

/// A message longer than this may exceed the window, once the receiver has returned any credit. Otherwise so few such
/// messages would fit that each would wait for a credit round trip.
constexpr std::uint64_t get_overdraft_threshold(std::uint64_t window) noexcept {
  return std::max<std::uint64_t>(window / 4, 1U << 16U);
}

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_malformed(std::string_view detail_text) {
  throw failure(status::malformed_frame, describe(status::malformed_frame) + ": " + std::string(detail_text));
}

/// Takes `values` by copy, so that a caller on the data path can keep them in registers.
template <class... Values>
  requires(sizeof...(Values) > 0)
[[noreturn, gnu::cold, gnu::noinline]] void throw_malformed(std::format_string<const Values&...> pattern,
                                                            Values... values) {
  throw_malformed(format_text(pattern, values...));
}

/// The start of every packet. A packet without frames is a heartbeat, and has sequence 0.
struct packet_header {
  static constexpr std::size_t size = 24;
  void fields(auto& archive) { archive(sequence, acknowledged, consumed); }

  std::uint64_t sequence = 0;
  std::uint64_t acknowledged = 0;  ///< Sequence number of the last received packet.
  std::uint64_t consumed = 0;      ///< Cumulative window credit returned.
};

/// Follows `packet_header`. It applies only to the rail that carries it.
struct receive_credit {
  static constexpr std::size_t size = 4;
  /// The `backlog` of a packet in the rail's overflow queue, which uses no receive.
  static constexpr std::uint16_t overflow_marker = 0xFFFF;
  void fields(auto& archive) { archive(posted, backlog); }

  std::uint16_t posted = 0;   ///< Cumulative receives that the sender has posted on this rail, modulo 65,536.
  std::uint16_t backlog = 0;  ///< Packets still queued at the sender.
};

inline constexpr std::size_t header_size = packet_header::size + receive_credit::size;

namespace frame {

enum class type : std::uint8_t {
  message = 1,
  part,
  credit_request,
  rendezvous_request,
  rendezvous_cancel,
  rendezvous_done,
  key_request,
  key_reply,
  inline_data,
  key_release,
  rail_bytes,
  lookup,
  key,
  atomic,
  result,
  revoke,
  revoked,
  close_rail,
  rail_closed,
  port,
  fin,
  bye,
  packet_size,
  flush_key,
  bulk_rail,
  transient_key,
  grant_release,
  copied_access,
  rendezvous_claim,
  rendezvous_commit,
  rendezvous_abort,
  long_part,
  rendezvous_push,
  rendezvous_data,
  notification_request,
  notification_reply,
  notification_credit,
  notification,
  device,
};

/// The result of a request. Unlike `status`, its values are the same on every system.
enum class result_code : std::uint8_t { ok, denied, misaligned, no_memory, bad_address };

inline status to_status(result_code value) {
  switch (value) {
    case result_code::ok:
      return status::ok;
    case result_code::denied:
      return status::access_denied;
    case result_code::misaligned:
      return status::invalid_argument;
    case result_code::no_memory:
      return status::no_memory;
    case result_code::bad_address:
      return status::bad_address;
  }
  throw_malformed("unknown result code {}", std::to_underlying(value));
}

/// Maximum encoded size of a frame, excluding its payload.
inline constexpr std::size_t max_size = 48;

template <type Type>
struct empty_frame {
  static constexpr type code = Type;
  void fields(auto& /*archive*/) {}
};

/// A frame followed by `size` payload bytes.
template <type Type>
struct payload_frame {
  static constexpr type code = Type;
  static constexpr std::size_t overhead = 3;
  void fields(auto& archive) { archive(size); }
  std::uint16_t size = 0;
};

using message = payload_frame<type::message>;  ///< A message, or its last part.
using part = payload_frame<type::part>;
using port = payload_frame<type::port>;      ///< Another address of the server, as text.
using device = payload_frame<type::device>;  ///< A request or a reply of lib/channel/device.
using credit_request = empty_frame<type::credit_request>;
using rail_closed = empty_frame<type::rail_closed>;
using fin = empty_frame<type::fin>;
using bye = empty_frame<type::bye>;

struct rendezvous_request {
  static constexpr type code = type::rendezvous_request;
  void fields(auto& archive) { archive(id, size, rail, remote_address.address, remote_address.key); }
  /// Without a rail, a key is the grant of a message in device memory.
  [[nodiscard]] grant_id get_device_grant() const noexcept {
    return rail == rail_id::none ? grant_id{remote_address.key} : grant_id::none;
  }

  rendezvous_id id{};
  std::uint64_t size = 0;
  rail_id rail = rail_id::none;  ///< The rail on which `remote_address` maps the whole message, if any.
  rma_address remote_address{};
};

/// Announces a rendezvous message whose bytes follow in `rendezvous_data` frames.
struct rendezvous_push {
  static constexpr type code = type::rendezvous_push;
  void fields(auto& archive) { archive(id, size); }
  rendezvous_id id{};
  std::uint64_t size = 0;
};

/// Followed by the next `size` bytes of the latest pushed message.
struct rendezvous_data {
  static constexpr type code = type::rendezvous_data;
  void fields(auto& archive) { archive(size); }
  std::uint32_t size = 0;
};

/// As `part` or `message`, for a payload that may fill an enlarged packet.
struct long_part {
  static constexpr type code = type::long_part;
  void fields(auto& archive) { archive(size, is_last); }
  std::uint32_t size = 0;
  std::uint8_t is_last = 0;
};

template <type Type, class Id>
struct id_frame {
  static constexpr type code = Type;
  void fields(auto& archive) { archive(id); }
  Id id{};
};

using rendezvous_cancel = id_frame<type::rendezvous_cancel, rendezvous_id>;
using rendezvous_claim = id_frame<type::rendezvous_claim, rendezvous_id>;
using rendezvous_commit = id_frame<type::rendezvous_commit, rendezvous_id>;
/// Withdraws a message that was committed early, because the sender can no longer read it.
using rendezvous_abort = id_frame<type::rendezvous_abort, rendezvous_id>;
using key_release = id_frame<type::key_release, key_request_id>;

struct rendezvous_done {
  static constexpr type code = type::rendezvous_done;
  void fields(auto& archive) { archive(id, is_delivered); }
  rendezvous_id id{};
  std::uint8_t is_delivered = 0;
};

struct key_request {
  static constexpr type code = type::key_request;
  void fields(auto& archive) { archive(id, message, rail, offset, size); }
  key_request_id id{};
  rendezvous_id message{};
  rail_id rail{};
  std::uint64_t offset = 0;
  std::uint32_t size = 0;
};

struct key_reply {
  static constexpr type code = type::key_reply;
  void fields(auto& archive) { archive(id, size, remote_address.address, remote_address.key); }
  key_request_id id{};
  std::uint32_t size = 0;  ///< At most the requested size. Zero: `remote_address` maps the whole message.
  rma_address remote_address{};
};

/// A response to `key_request` that carries the first `size` requested bytes instead of a key.
struct inline_data {
  static constexpr type code = type::inline_data;
  void fields(auto& archive) { archive(id, size); }
  key_request_id id{};
  std::uint16_t size = 0;
};

/// The bytes of a rendezvous message that `rail` carried, for the sender's statistics.
struct rail_bytes {
  static constexpr type code = type::rail_bytes;
  void fields(auto& archive) { archive(rail, bytes); }
  rail_id rail{};
  std::uint64_t bytes = 0;
};

struct lookup {
  static constexpr type code = type::lookup;
  void fields(auto& archive) { archive(grant, rail); }
  grant_id grant{};
  rail_id rail{};
};

struct key {
  static constexpr type code = type::key;
  void fields(auto& archive) {
    archive(grant, rail, outcome, rights, size, remote_address.address, remote_address.key);
  }
  grant_id grant{};
  rail_id rail{};
  result_code outcome = result_code::denied;
  remote_access rights = remote_access::none;
  std::uint64_t size = 0;
  rma_address remote_address{};
};

/// A key that the initiator must release as soon as no access needs it.
struct transient_key : key {
  static constexpr type code = type::transient_key;
};

struct atomic {
  static constexpr type code = type::atomic;
  void fields(auto& archive) { archive(grant, offset, is_compare_swap, operand, expected); }
  grant_id grant{};
  std::uint64_t offset = 0;
  std::uint8_t is_compare_swap = 0;
  std::uint64_t operand = 0;
  std::uint64_t expected = 0;
};

/// The response to the oldest unanswered `atomic`.
struct result {
  static constexpr type code = type::result;
  void fields(auto& archive) { archive(outcome, previous_value); }
  result_code outcome = result_code::denied;
  std::uint64_t previous_value = 0;
};

template <type Type>
struct grant_frame {
  static constexpr type code = Type;
  void fields(auto& archive) { archive(grant); }
  grant_id grant{};
};

using revoke = grant_frame<type::revoke>;
using revoked = grant_frame<type::revoked>;
using grant_release = grant_frame<type::grant_release>;
using notification_request = grant_frame<type::notification_request>;

/// Allows `count` more notifications for `grant`. If `outcome` is not `ok`, the grant accepts no more.
struct notification_credit {
  static constexpr type code = type::notification_credit;
  void fields(auto& archive) { archive(grant, outcome, count); }
  grant_id grant{};
  result_code outcome = result_code::denied;
  std::uint16_t count = 0;
};

/// The response to `notification_request`. If it gives no credit, a `notification_credit` frame will.
struct notification_reply : notification_credit {
  static constexpr type code = type::notification_reply;
};

/// All the data of a put is in the memory of `grant`.
struct notification {
  static constexpr type code = type::notification;
  void fields(auto& archive) { archive(grant, value); }
  grant_id grant{};
  std::uint64_t value = 0;
};

/// Followed by one message of `copy_access`, of `size` bytes.
struct copied_access {
  static constexpr type code = type::copied_access;
  void fields(auto& archive) { archive(is_raw, size); }
  std::uint8_t is_raw = 0;  ///< Whether the request has a raw ticket's key and addresses, not a grant and offsets.
  std::uint16_t size = 0;
};

/// Sets the maximum packet size, effective `resize_delay` packets later.
struct packet_size {
  static constexpr type code = type::packet_size;
  void fields(auto& archive) { archive(size); }
  std::uint32_t size = 0;
};

/// The address of a byte that the peer may read on `rail` to flush its earlier writes. Valid only if `outcome` is `ok`.
struct flush_key {
  static constexpr type code = type::flush_key;
  void fields(auto& archive) { archive(rail, outcome, remote_address.address, remote_address.key); }

  rail_id rail{};
  result_code outcome = result_code::denied;
  rma_address remote_address{};
};

struct bulk_rail {
  enum class event_type : std::uint8_t {
    // `rail` is the path's main rail.
    request,     ///< Sent by the client.
    invitation,  ///< The server is ready to accept a bulk rail.
    rejection,
    // `rail` is the bulk rail.
    ready,
    ready_for_packets,
    reclaimed,  ///< Like `close_rail`, but the rail has not failed.
  };

  static constexpr type code = type::bulk_rail;
  void fields(auto& archive) { archive(rail, event, port); }
  rail_id rail{};
  event_type event{};
  std::uint16_t port = 0;  ///< In an invitation: the port to dial, or zero for that of the main rail.
};

struct close_rail {
  static constexpr type code = type::close_rail;
  void fields(auto& archive) { archive(rail); }
  rail_id rail{};
};

/// Decodes a frame's fields. Throws `failure` if the frame is truncated.
template <class Frame>
[[gnu::always_inline]] inline Frame read(byte_reader& reader) {
  Frame parsed;
  parsed.fields(reader);
  if (!reader.is_ok()) throw_malformed("the packet ends inside a frame's fields");
  return parsed;
}

inline const_segment read_bytes(byte_reader& reader, std::size_t size) {
  const const_segment bytes = reader.read_bytes(size);
  if (!reader.is_ok()) throw_malformed("a payload of {} bytes runs past the end of the packet", size);
  return bytes;
}

}  // namespace frame
}  // namespace weft::detail::protocol
