#include "channel/protocol/hello.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "base/format.hpp"
#include "base/random.hpp"
#include "base/text.hpp"

namespace weft::detail::protocol {
namespace {

// In every protocol version, a hello begins with this and the major version, so that a peer of any version can
// decode the rejection that it gets.
constexpr std::string_view magic = "weft";
constexpr std::size_t max_private_data = 55;

void visit_fields(auto& archive, auto& message) {
  archive(message.minor, message.kind, message.type, message.channel, message.secret, message.rail, message.packet_size,
          message.window, message.max_message_size, message.peer_timeout_ms, message.rail_timeout_ms,
          message.receive_count);
}

std::uint32_t to_wire(std::chrono::milliseconds timeout) {
  return static_cast<std::uint32_t>(std::min<std::int64_t>(timeout.count(), std::numeric_limits<std::uint32_t>::max()));
}

void require_option(bool condition, const char* rule, auto value) {
  if (!condition) throw failure(status::invalid_argument, format_text("channel_options: {}, but is {}", rule, value));
}

}  // namespace

hello hello::from_options(framing kind, const channel_options& options) {
  require_option(options.receive_window >= min_window && options.receive_window <= max_window,
                 "receive_window must be from 64 bytes to 1 GiB", options.receive_window);
  require_option(options.peer_timeout.count() == 0 || options.peer_timeout >= min_timeout,
                 "peer_timeout must be zero, or at least 20 ms", options.peer_timeout.count());
  require_option(options.rail_timeout >= min_timeout, "rail_timeout must be at least 20 ms",
                 options.rail_timeout.count());
  require_option(options.linger.count() >= 0, "linger must not be negative", options.linger.count());
  return {.kind = kind,
          .window = static_cast<std::uint32_t>(options.receive_window),
          .max_message_size = options.max_message_size,
          .peer_timeout_ms = to_wire(options.peer_timeout),
          .rail_timeout_ms = to_wire(options.rail_timeout)};
}

hello hello::make_request(framing kind, const channel_options& options, hello_type type) {
  hello request = from_options(kind, options);
  request.type = type;
  request.channel = generate_secret();
  request.secret = generate_secret();
  return request;
}

std::string hello::encode() const {
  std::array<std::byte, max_private_data> storage;
  byte_writer out(storage.data());
  out.append(to_bytes(magic));
  out(major_version);
  visit_fields(out, *this);
  if (upgrade != transport_upgrade::none) out(upgrade, host_id);
  return std::string(to_text(out.get_written())) + rdm_provider;
}

hello hello::decode(std::string_view data) {
  if (!data.starts_with(magic) || data.size() == magic.size()) {
    throw failure(status::not_weft, describe(status::not_weft) + "; a plain libfabric peer needs a msg_endpoint");
  }
  byte_reader in(to_bytes(data.substr(magic.size())));
  std::uint8_t major = 0;
  in(major);
  if (major != major_version) {
    throw failure(status::version_mismatch,
                  format_text("the peer uses version {} of weft's channel protocol, but this side uses version {}; "
                              "upgrade both ends together",
                              major, major_version));
  }
  // A later minor version may append fields.
  hello message;
  visit_fields(in, message);
  if (in.get_remaining().size() >= sizeof message.upgrade + sizeof message.host_id)
    in(message.upgrade, message.host_id);
  if (message.upgrade == transport_upgrade::rdm) message.rdm_provider = to_text(in.get_remaining());
  const auto min_timeout_ms = static_cast<std::uint32_t>(min_timeout.count());
  const bool is_valid = in.is_ok() && message.kind <= framing::bytes &&
                        message.type <= hello_type::credentials_mismatch && message.packet_size >= min_packet_size &&
                        message.packet_size <= max_packet_size && message.window >= min_window &&
                        message.window <= max_window &&
                        (message.peer_timeout_ms == 0 || message.peer_timeout_ms >= min_timeout_ms) &&
                        message.rail_timeout_ms >= min_timeout_ms &&
                        (message.receive_count == 0 || message.receive_count >= min_credited_receives);
  if (!is_valid)
    throw failure(status::malformed_frame,
                  format_text("the peer's hello of {} bytes is truncated, or has a value out of range", data.size()));
  return message;
}

std::string hello::describe_provider() const {
  return upgrade == transport_upgrade::rdm ? "named " + quoted(rdm_provider) : "named none, or one with connections";
}

const char* hello::describe_credentials() const noexcept {
  if (upgrade == transport_upgrade::tls_key) return "a pre-shared key";
  return upgrade == transport_upgrade::tls_certificate ? "a certificate" : "no credentials";
}

void hello::expect_acceptance() const {
  switch (type) {
    case hello_type::accepted:
      return;
    case hello_type::wrong_version:
      throw failure(status::version_mismatch, format_text("the listener rejected this side's hello of version {}.{}",
                                                          major_version, minor_version));
    case hello_type::wrong_framing:
      throw failure(status::connection_refused, kind == framing::bytes
                                                    ? "the listener is a stream_listener; connect with a stream"
                                                    : "the listener is a channel_listener; connect with a channel");
    case hello_type::unknown_channel:
      throw failure(status::connection_refused, "the listener has no channel with this rail's channel id and secret");
    case hello_type::needs_shared_memory:
      throw failure(status::connection_refused,
                    "the listener has named provider shm, and this channel cannot use shared memory");
    case hello_type::address_in_use:
      throw failure(status::address_in_use, "the listener has a channel from this address and port already");
    case hello_type::provider_mismatch:
      throw failure(status::connection_refused,
                    "the two sides must name the same provider, and the listener has " + describe_provider());
    case hello_type::credentials_mismatch:
      throw failure(status::authentication_failed,
                    upgrade == transport_upgrade::none
                        ? "this side has credentials, and the server has none"
                        : format_text("the server requires {}, and this side has none; see fabric_options::tls",
                                      describe_credentials()));
    default:
      throw failure(status::malformed_frame,
                    format_text("the listener's hello has request type {}", std::to_underlying(type)));
  }
}

}  // namespace weft::detail::protocol
