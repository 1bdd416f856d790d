// Transfers in one direction.

#include "on_asio/implementations.hpp"
#include "raw/loops.hpp"
#include "raw/rdm.hpp"
#include "raw/ucx.hpp"

namespace bench {
namespace {

using on_asio::transport;

const registration msg_rate({
    .name = "msg/rate",
    .title = "64-byte messages, 64 outstanding",
    .reported_metric = thousands_per_second(),
    .entries = {{on_asio::messages({transport::msg_endpoint})},
                {raw::messages()},
                {ucx::messages(ucx::release::newest)},
                {ucx::messages(ucx::release::system)}},
});

const registration channel_rate({
    .name = "channel/rate",
    .title = "64-byte messages, each send awaited",
    .reported_metric = thousands_per_second(),
    .entries = {{on_asio::messages({transport::channel})},
                {raw::messages(), at_least(15)},
                {ucx::messages(ucx::release::newest), at_least(15)},
                {ucx::messages(ucx::release::system), at_least(15)},
                {on_asio::messages(on_asio::asio_tcp())},
                {on_asio::messages(on_asio::asio_tcp_polled())},
                {on_asio::messages(
                    {.transport_type = transport::tcp_socket, .name = "Asio TCP, Nagle", .nagle = true})}},
});

scenario make_large_transfer_scenario(const std::string& name, const std::string& title,
                                      const std::vector<entry>& entries) {
  return {
      .name = name, .title = title, .reported_metric = mebibytes_per_second(), .entries = entries, .sizes = {mebibyte}};
}

const registration msg_bandwidth(make_large_transfer_scenario("msg/bandwidth", "1 MiB messages, 4 outstanding",
                                                              {{on_asio::messages({transport::msg_endpoint})},
                                                               {raw::messages(), at_least(0.95)},
                                                               {ucx::messages(ucx::release::newest)},
                                                               {ucx::messages(ucx::release::system)}}));

const registration channel_bandwidth(
    make_large_transfer_scenario("channel/bandwidth", "1 MiB messages, 4 outstanding",
                                 {{on_asio::messages({.transport_type = transport::channel, .pipelined = true})},
                                  {raw::messages(), at_least(0.95)},
                                  {ucx::messages(ucx::release::newest)},
                                  {ucx::messages(ucx::release::system)},
                                  {on_asio::messages(on_asio::asio_tcp())},
                                  {on_asio::messages(on_asio::asio_tcp_polled())}}));

const registration channel_lockstep(make_large_transfer_scenario(
    "channel/bandwidth-awaited", "1 MiB messages, each awaited, where the loop has 4 outstanding",
    {{on_asio::messages({transport::channel})}, {raw::messages(), at_least(0.95)}}));

const registration large_message_sizes({
    .name = "channel/large-sizes",
    .title = "messages of 256 KiB to 4 MiB",
    .reported_metric = mebibytes_per_second(),
    .entries = {{raw::messages()},
                {on_asio::messages({.transport_type = transport::channel, .name = "channel", .pipelined = true}),
                 at_least(0.95)},
                {on_asio::messages({transport::channel, "channel, awaited"}), at_least(0.95)},
                {on_asio::messages({transport::msg_endpoint, "msg_endpoint"}), at_least(0.95)}},
    .comparison_mode = comparison::growth,
    .sizes = {256 * kibibyte, 512 * kibibyte, 700 * kibibyte, mebibyte, 4 * mebibyte},
});

const registration stream_bulk(make_large_transfer_scenario("stream/bulk", "1 MiB buffers, one write per buffer",
                                                            {{on_asio::messages({transport::stream})},
                                                             {on_asio::messages(on_asio::asio_tcp()), at_least(1)}}));

const registration put_bandwidth(make_large_transfer_scenario("rma/put", "1 MiB remote writes, 4 outstanding",
                                                              {{on_asio::puts({transport::msg_endpoint})},
                                                               {raw::puts(), at_least(0.95)}}));

const registration get_bandwidth(make_large_transfer_scenario("rma/get", "1 MiB remote reads, 4 outstanding",
                                                              {{on_asio::gets({transport::msg_endpoint})},
                                                               {raw::gets(), at_least(0.95)}}));

const registration rdm_get(make_large_transfer_scenario("rdm/get", "1 MiB remote reads, one at a time, on ofi_rxm",
                                                        {{on_asio::gets({.transport_type = transport::rdm_on_rxm,
                                                                         .name = "weft, no introductions, zero_copy",
                                                                         .introductions = false,
                                                                         .zero_copy = true})},
                                                         {raw::rdm_gets(raw::rdm_provider::rxm), at_least(0.9)},
                                                         {on_asio::gets({transport::rdm_on_rxm})}}));

}  // namespace
}  // namespace bench
