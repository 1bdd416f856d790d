#pragma once

#include <weft/channel_options.hpp>
#include <weft/detail/core/channel_core.hpp>

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "channel/protocol/frames.hpp"

namespace weft::detail::protocol {

inline constexpr std::uint8_t major_version = 2;
inline constexpr std::uint8_t minor_version = 0;

/// Valid ranges of the hello's fields.
inline constexpr std::uint32_t min_packet_size = 512;
inline constexpr std::uint32_t max_packet_size = 65'472;
inline constexpr std::uint32_t min_window = 64;
inline constexpr std::uint32_t max_window = 1U << 30U;
inline constexpr std::chrono::milliseconds min_timeout{20};
/// With fewer receives, packets that announce receive credit would trigger each other indefinitely.
inline constexpr std::uint8_t min_credited_receives = 3;

/// The private data of a rail's connection request, acceptance or rejection.
struct hello {
  enum class hello_type : std::uint8_t {
    single_rail,     ///< Creates a channel with only this rail.
    multi_rail,      ///< The first rail to arrive creates the channel.
    discover_rails,  ///< Like `multi_rail`, and requests the server's other addresses.
    join,            ///< Adds a rail to an existing channel.
    accepted,
    wrong_version,
    wrong_framing,
    unknown_channel,
    needs_shared_memory,   ///< One side requires shared memory, which is unavailable.
    address_in_use,        ///< A shared-memory channel already has the client's address.
    provider_mismatch,     ///< One side requires an RDM rail, and the other has not named the same provider.
    credentials_mismatch,  ///< The client lacks the listener's kind of credentials, which `upgrade` gives.
  };

  /// Negotiates TLS, or the upgrade to shared memory or to an RDM rail.
  enum class transport_upgrade : std::uint8_t {
    none,
    shm_requested,
    shm_required,
    shm_offered,      ///< The server has sent the memory's descriptor.
    shm_unreachable,  ///< The peer is not in this side's network namespace.
    shm_failed,
    rdm,              ///< This side requires an RDM rail.
    tls_key,          ///< A TLS handshake with a pre-shared key follows, and then the real hellos.
    tls_certificate,  ///< Likewise, with certificates.
    tls_token,        ///< `channel` and `secret` are a token from such a handshake.
  };

  std::uint8_t minor = minor_version;
  framing kind = framing::messages;
  hello_type type = hello_type::single_rail;
  std::uint64_t channel = 0;  ///< The client's channel id. In an acceptance, the server's channel id.
  std::uint64_t secret = 0;
  rail_id rail = rail_id::none;
  std::uint16_t packet_size = max_packet_size;  ///< The client's upper limit. In an acceptance, the negotiated size.
  std::uint32_t window = 0;
  std::uint64_t max_message_size = 0;
  std::uint32_t peer_timeout_ms = 0;
  std::uint32_t rail_timeout_ms = 0;
  /// Receives posted on this rail before the handshake. Zero if its packets need no receive credit.
  std::uint8_t receive_count = 0;
  /// `upgrade` and `host_id` are omitted from the encoding if `upgrade` is `none`.
  transport_upgrade upgrade = transport_upgrade::none;
  std::uint16_t host_id = 0;   ///< Usually differs between hosts.
  std::string rdm_provider{};  ///< Only with `transport_upgrade::rdm`.

  /// A hello with this side's limits. Throws `failure` if an option is out of range.
  static hello from_options(framing kind, const channel_options& options);

  /// Like `from_options`, for a client, with a random channel id and secret.
  static hello make_request(framing kind, const channel_options& options, hello_type type);

  /// Throws `failure`: `not_weft`, `version_mismatch` or `malformed_frame`.
  static hello decode(std::string_view data);
  [[nodiscard]] std::string encode() const;

  /// The sender's provider selection, as a phrase that follows "has".
  [[nodiscard]] std::string describe_provider() const;

  /// The sender's kind of credentials, as a phrase that follows "has".
  [[nodiscard]] const char* describe_credentials() const noexcept;

  /// Throws `failure` with the server's reason, unless this is an acceptance.
  void expect_acceptance() const;
};

}  // namespace weft::detail::protocol
