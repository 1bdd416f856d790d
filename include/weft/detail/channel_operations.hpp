// The connect and receive operations of `channel` and `stream`.

#pragma once

#include <weft/address.hpp>
#include <weft/detail/core/channel_core.hpp>
#include <weft/detail/io_handle.hpp>

#include <array>
#include <concepts>
#include <cstddef>
#include <iterator>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace weft::detail {

/// Equivalent to `std::ranges::range`, without the compile time of <ranges>.
template <class T>
concept range = requires(T& value) {
  std::ranges::begin(value);
  std::ranges::end(value);
};

template <class T>
concept address_range = range<const T> && requires(const T& value) {
  { *std::ranges::begin(value) } -> std::convertible_to<address>;
};

using receive_mode = receive_operation::receive_mode;

/// A receive, which dequeues its message only when its handler is about to run.
struct receive_op : receive_operation {
  using signature = void(error_code, std::size_t);

  static constexpr bool has_size_result = true;

  [[gnu::always_inline]] ~receive_op() = default;

  bool try_take_result() { return !channel || std::exchange(channel, nullptr)->try_take_result(*this); }
  [[nodiscard]] std::tuple<error_code, std::size_t> make_arguments() const noexcept {
    return {to_error_code(result), transferred};
  }
};

template <>
inline constexpr bool needs_destructor<receive_op> = false;

template <class Addresses, class Token>
auto launch_connect(io_handle<channel_core>& handle, const Addresses& peers, Token&& token) {
  std::vector<location> locations;
  for (const address& peer : peers) locations.push_back(access::value(peer));
  return handle.launch<plain_op>(
      std::forward<Token>(token),
      [locations = std::move(locations)](channel_core& core, operation& op) { core.connect(op, locations); });
}

template <receive_mode Mode, class Op = receive_op, class Token, class Buffers = no_buffers>
auto launch_receive(io_handle<channel_core>& handle, Token&& token, const Buffers& buffers = {}) {
  const auto start = [](channel_core& core, receive_operation& op) {
    op.mode = Mode;
    core.receive(op);
  };
  return handle.launch<Op>(std::forward<Token>(token), start, buffers);
}

/// Returns `function(segments, total_size)` for the buffer sequence. Only a long sequence allocates.
template <class Buffers, class Function>
auto call_with_segments(const Buffers& buffers, Function function) {
  constexpr std::size_t max_local_count = std::is_convertible_v<Buffers, asio::const_buffer> ? 1 : 8;
  auto next = asio::buffer_sequence_begin(buffers);
  const auto count = static_cast<std::size_t>(std::distance(next, asio::buffer_sequence_end(buffers)));
  const auto fill_and_call = [&](std::span<segment> segments) {
    std::size_t size = 0;
    for (segment& entry : segments) size += (entry = to_segment(asio::const_buffer(*next++))).size();
    return function(segments, size);
  };
  if (count > max_local_count) {
    std::vector<segment> segments(count);
    return fill_and_call(segments);
  }
  std::array<segment, max_local_count> segments;
  return fill_and_call(std::span(segments).first(count));
}

}  // namespace weft::detail
