#include "tls/request_tag.hpp"

#include <algorithm>
#include <array>

#include "base/bytes.hpp"
#include "base/text.hpp"
#include "tls/context.hpp"

namespace weft::detail::tls {
namespace {

constexpr std::chrono::minutes tag_period{5};
// These bits of a tag are those of its period's number, so that a server computes only one HMAC for each key.
constexpr std::uint64_t tag_period_mask = 3;

std::uint64_t get_tag_period(std::chrono::system_clock::time_point time) noexcept {
  return static_cast<std::uint64_t>(time.time_since_epoch() / tag_period);
}

std::uint64_t compute_tag(std::string_view key, request_nonce nonce, std::uint64_t period) {
  std::array<std::byte, sizeof nonce.channel + sizeof nonce.rail + sizeof period> message{};
  byte_writer{message.data()}(nonce.channel, nonce.rail, period);
  const std::string digest = compute_hmac(key, to_text(const_segment(message)));
  std::uint64_t tag = 0;
  byte_reader{to_bytes(digest)}(tag);
  return (tag & ~tag_period_mask) | (period & tag_period_mask);
}

}  // namespace

std::uint64_t make_request_tag(const context& configuration, request_nonce nonce,
                               std::chrono::system_clock::time_point now) {
  const std::string_view key = configuration.get_client_tag_key(std::chrono::system_clock::to_time_t(now));
  return key.empty() ? 0 : compute_tag(key, nonce, get_tag_period(now));
}

bool is_request_tag_valid(const context& configuration, request_nonce nonce, std::uint64_t tag,
                          std::chrono::system_clock::time_point now) {
  const std::uint64_t previous_period = get_tag_period(now) - 1;
  const std::uint64_t offset = (tag - previous_period) & tag_period_mask;
  return offset <= 2 && std::ranges::any_of(configuration.get_server_tag_keys(), [&](const std::string& key) {
           return compute_tag(key, nonce, previous_period + offset) == tag;
         });
}

}  // namespace weft::detail::tls
