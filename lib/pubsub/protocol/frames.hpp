// The frames between a publisher and a subscriber, as specified in docs/protocol.md. Each is one channel message.

#pragma once

#include <weft/detail/core/pubsub_core.hpp>

#include "base/bytes.hpp"
#include "base/format.hpp"

namespace weft::detail::pubsub {

/// The high bytes distinguish these from the messages of any other protocol.
enum class frame_type : std::uint32_t {
  // From the subscriber.
  hello = 0x70730001,  ///< The overflow policy and the window. The topic ranges follow.
  subscribe,           ///< The first and last topic.
  unsubscribe,         ///< Likewise.
  credit,              ///< The total cost of the frames that have been consumed.
  release,             ///< A mapped lease's id.
  // From the publisher.
  acknowledge,  ///< How many `hello`, `subscribe` and `unsubscribe` frames have taken effect.
  refuse,       ///< The `refusal`, and the limit that applies.
  batch,        ///< How many publications were dropped before it. Records follow.
  long_record,  ///< As `batch`, with one record header. The next message is the payload.
  mapped,       ///< A pool slot and an offset. One record header follows.
  end,
};

enum class refusal : std::uint8_t { none, blocking_policy, subscriber_limit };

struct frame_header {
  static constexpr std::size_t encoded_size = 20;

  void write(byte_writer& out) const noexcept { out(type, first, second); }

  frame_type type{};
  std::uint64_t first = 0;
  std::uint64_t second = 0;
};

/// Precedes a payload. Padding follows the payload, so that every payload of a frame is aligned to 8 bytes.
struct record_header {
  static constexpr std::size_t encoded_size = 12;

  static constexpr std::size_t get_padded_size(std::size_t payload_size) noexcept {
    return (encoded_size + payload_size + 7) / 8 * 8;
  }

  void write(byte_writer& out) const noexcept { out(size, topic); }

  std::uint32_t size = 0;
  std::uint64_t topic = 0;
};

inline constexpr std::size_t single_header_size = frame_header::encoded_size + record_header::encoded_size;
inline constexpr std::size_t encoded_range_size = 16;
inline constexpr std::size_t max_hello_size = frame_header::encoded_size + max_subscription_ranges * encoded_range_size;

/// Publications up to this size are packed into batches.
inline constexpr std::size_t max_packed_size = std::size_t{8} << 10U;
/// A batch is sent when it reaches this size.
inline constexpr std::size_t batch_size = std::size_t{60} << 10U;
/// A longer payload is a message of its own, so that the channel can transfer it from one contiguous buffer.
inline constexpr std::size_t max_inline_size = std::size_t{256} << 10U;

inline constexpr std::size_t min_receive_window = std::size_t{1} << 10U;
inline constexpr std::size_t max_receive_window = std::size_t{1} << 30U;

/// What a queue entry of `size` bytes counts against a window or a queue's capacity.
constexpr std::size_t get_entry_cost(std::size_t size) noexcept { return size + 128; }

using shared_bytes = std::shared_ptr<std::byte[]>;

template <class... Arguments>
[[noreturn]] void throw_malformed(std::format_string<const Arguments&...> pattern, const Arguments&... arguments) {
  throw failure(status::malformed_frame, "invalid publish-subscribe frame: " + format_text(pattern, arguments...));
}

inline frame_header read_frame_header(byte_reader& in) {
  const std::size_t size = in.get_remaining().size();
  frame_header header;
  in(header.type, header.first, header.second);
  if (!in.is_ok()) throw_malformed("size {} is below header size {}", size, frame_header::encoded_size);
  return header;
}

}  // namespace weft::detail::pubsub
