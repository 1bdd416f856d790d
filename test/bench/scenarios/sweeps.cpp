// Latency and bandwidth against size.

#include <weft/channel_options.hpp>

#include "on_asio/implementations.hpp"
#include "raw/loops.hpp"
#include "raw/ucx.hpp"

namespace bench {
namespace {

using on_asio::transport;

// A channel changes its transfer method at three thresholds. There is a size on each side of each.
std::vector<std::size_t> get_sweep_sizes() {
  const std::size_t window = weft::channel_options().receive_window;
  std::vector<std::size_t> sizes{8, 64, 256, kibibyte, 4 * kibibyte, 16 * kibibyte, 64 * kibibyte};
  sizes.insert(sizes.end(), {31 * kibibyte, 32 * kibibyte});                // One packet, or several.
  sizes.insert(sizes.end(), {window / 2, window, window + 1, 2 * window});  // Copied, or read by the receiver.
  sizes.insert(sizes.end(), {mebibyte, mebibyte + 1});                      // One read, or several.
  sizes.insert(sizes.end(), {4 * mebibyte, 16 * mebibyte, 64 * mebibyte});
  std::ranges::sort(sizes);
  sizes.erase(std::ranges::unique(sizes).begin(), sizes.end());
  return sizes;
}

const registration bandwidth_sweep({
    .name = "sweep/bandwidth",
    .title = "messages in one direction",
    .reported_metric = mebibytes_per_second(),
    .entries = {{on_asio::messages({.transport_type = transport::channel, .name = "channel", .pipelined = true})},
                {raw::messages(), at_least(0.85)},
                {on_asio::messages({transport::msg_endpoint, "msg_endpoint"})},
                {ucx::messages(ucx::release::newest)},
                {ucx::messages(ucx::release::system)},
                {on_asio::messages(on_asio::asio_tcp())},
                {on_asio::messages(on_asio::asio_tcp_polled())}},
    .sizes = get_sweep_sizes(),
});

const registration latency_sweep({
    .name = "sweep/latency",
    .title = "a message and its echo",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_asio::round_trips({transport::channel, "channel"})},
                {raw::round_trips()},
                {on_asio::round_trips({transport::msg_endpoint, "msg_endpoint"})},
                {ucx::round_trips(ucx::release::newest)},
                {ucx::round_trips(ucx::release::system)},
                {on_asio::round_trips(on_asio::asio_tcp())},
                {on_asio::round_trips(on_asio::asio_tcp_polled())}},
    .sizes =
        [] {
          std::vector<std::size_t> sizes = get_sweep_sizes();
          std::erase_if(sizes, [](std::size_t size) { return size > mebibyte; });  // Larger sizes are bandwidth-bound.
          return sizes;
        }(),
});

}  // namespace
}  // namespace bench
