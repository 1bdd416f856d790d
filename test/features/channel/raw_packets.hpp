// Handshakes and packets for a msg_endpoint that emulates a channel.

#pragma once

#include <array>
#include <string>
#include <string_view>

#include "channel/protocol/hello.hpp"

namespace weft::test {

namespace protocol = detail::protocol;

inline protocol::hello make_client_hello(
    protocol::hello::hello_type hello_type = protocol::hello::hello_type::single_rail) {
  auto hello = protocol::hello::from_options(detail::framing::messages, {});
  hello.minor = 255;  // The raw client posts no receives. This value exempts it from the strict NIC's check.
  hello.type = hello_type;
  hello.rail = protocol::make_rail_id(1, 0);
  return hello;
}

/// The start of a hello with the next major version.
inline std::string make_next_version_hello() {
  return "weft" + std::string(1, static_cast<char>(protocol::major_version + 1)) + "something new";
}

inline std::string make_packet(std::uint64_t sequence, std::string_view frames) {
  std::array<std::byte, protocol::header_size> bytes{};
  detail::byte_writer out(bytes.data());
  protocol::packet_header{.sequence = sequence}.fields(out);
  protocol::receive_credit{}.fields(out);
  return std::string(detail::to_text(out.get_written())).append(frames);
}

inline std::string make_message_frame(std::string_view text) {
  std::array<std::byte, protocol::frame::max_size> bytes{};
  detail::byte_writer out(bytes.data());
  out(protocol::frame::type::message, static_cast<std::uint16_t>(text.size()));
  return std::string(detail::to_text(out.get_written())).append(text);
}

}  // namespace weft::test
