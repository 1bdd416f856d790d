// What a peer can send before it is authenticated: a hello, and the packets of a TLS handshake. Also changes the
// records that follow the handshake.

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "channel/protocol/hello.hpp"
#include "script.hpp"
#include "tls/context.hpp"
#include "tls/request_tag.hpp"
#include "tls/session.hpp"

namespace weft::fuzz {
namespace {

std::shared_ptr<const tls::context> make_context(char digit) {
  return std::make_shared<tls::context>(tls_options{.pre_shared_key_file = "key"},
                                        tls::credential_texts{.pre_shared_key = std::string(64, digit)});
}

void check_request_tag(const protocol::hello& request) {
  static const auto key = make_context('a');
  const tls::request_nonce nonce{request.channel, std::to_underlying(request.rail)};
  const auto now = std::chrono::system_clock::from_time_t(1'800'000'000);
  const auto matches_tag_at = [&](int minutes) {
    return request.secret == tls::make_request_tag(*key, nonce, now + std::chrono::minutes(minutes));
  };
  require(tls::is_request_tag_valid(*key, nonce, request.secret, now) ==
              (matches_tag_at(-5) || matches_tag_at(0) || matches_tag_at(5)),
          "only the tags of three periods are valid");
}

void check_hello(std::string_view encoded) {
  try {
    const auto decoded = protocol::hello::decode(encoded);
    require(protocol::hello::decode(decoded.encode()).encode() == decoded.encode(), "a hello survives a round trip");
    check_request_tag(decoded);
    decoded.expect_acceptance();
  } catch (const failure& cause) {
    require(is_printable(cause.what()), "the error text is printable");
  }
}

void forward_handshake_output(tls::session& sender, tls::session& receiver, script& input) {
  const std::string bytes = mutate_bytes(sender.take_handshake_output(), input);
  for (const_segment unread = to_bytes(bytes); !unread.empty() && !receiver.is_established();) {
    const const_segment part = unread.first(std::min<std::size_t>(unread.size(), 512 - input.next_number() % 512));
    unread = unread.subspan(part.size());
    receiver.advance_handshake(part);
  }
}

void check_records(tls::session& client, tls::session& server, script& input) {
  const std::string packet(input.next_number() % 40'000, 'p');
  std::string records(packet.size() + tls::session::get_overhead(packet.size()), '\0');
  records.resize(client.encrypt(to_bytes(packet), {}, as_writable_bytes(std::span(records))));
  const std::string received = mutate_bytes(records, input);
  std::vector<char> buffer(received.begin(), received.end());
  try {
    buffer.resize(server.decrypt(as_writable_bytes(std::span(buffer))));
  } catch (const failure&) {
    return require(received != records, "unchanged records are accepted");
  }
  require(received == records && std::ranges::equal(buffer, packet), "only unchanged records are delivered");
}

void check_handshake(script input) {
  static const auto right_key = make_context('a');
  static const auto wrong_key = make_context('b');
  const bool has_same_key = !input.next_flag();
  tls::session client(has_same_key ? right_key : wrong_key, tls::session::side::client);
  tls::session server(right_key, tls::session::side::server);
  try {
    client.advance_handshake({});
    // A HelloRetryRequest adds a round trip.
    for (int round = 0; round < 3; ++round) {
      forward_handshake_output(client, server, input);
      forward_handshake_output(server, client, input);
    }
  } catch (const failure& cause) {
    return require(cause.get_code() == status::authentication_failed && is_printable(cause.what()),
                   "a handshake fails with authentication_failed and a printable text");
  }
  require(has_same_key || (!client.is_established() && !server.is_established()), "a wrong key authenticates nobody");
  if (client.is_established() && server.is_established()) check_records(client, server, input);
}

}  // namespace
}  // namespace weft::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto bytes = std::as_bytes(std::span(data, size));
  weft::fuzz::check_hello(weft::detail::to_text(bytes));
  weft::fuzz::check_hello("weft\2" + std::string(weft::detail::to_text(bytes)));
  weft::fuzz::check_handshake(weft::fuzz::script(bytes));
  return 0;
}
