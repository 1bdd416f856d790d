// The channel messages that two endpoints with introductions exchange. docs/protocol.md specifies them.

#pragma once

#include "base/bytes.hpp"

namespace weft::detail::tagged {

enum class frame_type : std::uint8_t {
  message = 1,   ///< Has a tag and data, instead of the fields of `control_frame`.
  introduction,  ///< `id` is the sender's incarnation and `size` its window. A client appends its address.
  announcement,  ///< A message whose data stays at the sender.
  acceptance,    ///< Requests the data of announcement `id`.
  payload,       ///< The next channel message is that data, or is empty if the send was cancelled.
  withdrawal,    ///< The send of announcement `id` was cancelled.
  flush,
  report,  ///< `id` is the latest flush that has arrived, and `size` the window space that has been freed.
};

struct control_frame {
  static constexpr std::size_t encoded_size = 25;
  void fields(auto&& archive) { archive(type, id, tag, size); }

  frame_type type{};
  std::uint64_t id = 0;
  std::uint64_t tag = 0;
  std::uint64_t size = 0;
};

inline constexpr std::size_t message_header_size = 9;
inline constexpr std::size_t max_address_size = 128;

inline constexpr std::size_t min_window = std::size_t{4} << 10U;
inline constexpr std::size_t max_window = std::size_t{1} << 30U;
/// The window space that a message uses in addition to its data.
inline constexpr std::size_t message_overhead = 256;

/// A longer message is announced.
constexpr std::size_t get_eager_limit(std::size_t window) noexcept {
  return std::min(window / 8, std::size_t{256} << 10U);
}

}  // namespace weft::detail::tagged
