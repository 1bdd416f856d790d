// The wire format of an RDM rail, as specified in docs/protocol.md.

#pragma once

#include <cstdint>
#include <string>

#include "base/bytes.hpp"
#include "base/format.hpp"
#include "transport/link_rails.hpp"

namespace weft::detail::rdm {

/// Identifies one end of a rail on its endpoint, which assigns it.
enum class rail_token : std::uint64_t { none };

/// The maximum packet size. With its trailer, a packet is eager on every known provider. The size is also below the
/// threshold at which a channel enlarges its packets.
inline constexpr std::size_t rail_packet_size = (std::size_t{16} << 10U) - packet::overhead - 16;

/// The maximum size of a put or get message where the provider `has_long_eager_messages`.
inline constexpr std::size_t long_message_size = 63'984;

[[noreturn]] inline void throw_rail_protocol_error(const std::string& reason) {
  throw failure(status::malformed_frame, "RDM rail protocol violation: " + reason);
}

/// Ends each message on the provider. It is not a header, so that a channel's packet starts at the start of its slot.
struct trailer {
  enum class type : std::uint8_t { probe = 1, probe_reply, packet, access };
  static constexpr std::size_t size = 13;

  rail_token receiver{};
  std::uint32_t sequence = 0;  ///< Starts at 0 in each direction. Probes and their replies are not counted.
  type kind{};

  [[nodiscard]] bool is_probe() const noexcept { return kind <= type::probe_reply; }

  void write_after(packet& body) const noexcept { byte_writer(body.data + body.size)(receiver, sequence, kind); }
  static trailer read_after(const packet& body) noexcept {
    trailer result;
    byte_reader({body.data + body.size, size})(result.receiver, result.sequence, result.kind);
    return result;
  }
};

/// A message on the bootstrap TCP connection.
struct control_message {
  enum class type : std::uint8_t {
    request = 1,   ///< Advertises the client's endpoint for this rail.
    reply,         ///< Advertises the server's endpoint. If `token` is `none`, `text` is the error.
    open,          ///< The client's probe has received its reply, so the rail is open.
    open_copying,  ///< This bulk rail is open, without dedicated endpoints.
    doorbell,      ///< The sender has posted on the provider after an idle period.
    // The others have only their type, and a fragment its bytes. See `bootstrap_overflow`.
    fragment,  ///< A part of a message and its trailer.
    last_fragment,
    sync,        ///< Requests `sync_reply`.
    sync_reply,  ///< Everything before `sync` has been read.
  };
  static constexpr std::size_t max_size = 512;
  static constexpr std::size_t fixed_size = 25;

  type kind{};
  rail_number rail{};
  rail_token token{};
  std::uint32_t job_fingerprint = 0;  ///< Of the job key.
  std::uint64_t instance_id =
      0;               ///< Random for each thread if the provider connects synchronously, else for each endpoint.
  std::string text{};  ///< The endpoint's address.

  /// Truncates `text` so that the message fits in `max_size`.
  [[nodiscard]] packet_ptr encode() const {
    packet_ptr encoded = packet_ptr::allocate_on_heap(max_size);
    byte_writer out(encoded->data);
    out(kind);
    if (kind != type::doorbell) {
      out(rail, token, job_fingerprint, instance_id);
      out.append(to_bytes(std::string_view(text).substr(0, max_size - fixed_size)));
    }
    encoded->size = static_cast<std::uint32_t>(out.get_written().size());
    return encoded;
  }

  /// Throws `failure`.
  static control_message decode(const_segment bytes) {
    control_message result;
    byte_reader in(bytes);
    in(result.kind);
    if (result.kind == type::doorbell) return result;
    in(result.rail, result.token, result.job_fingerprint, result.instance_id);
    if (!in.is_ok() || result.kind < type::request || result.kind > type::doorbell)
      throw_rail_protocol_error(format_text("control message of type {} and {} bytes is invalid",
                                            std::to_underlying(result.kind), bytes.size()));
    result.text = to_text(in.get_remaining());
    return result;
  }
};

}  // namespace weft::detail::rdm
