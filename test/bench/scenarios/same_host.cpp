// Channels and streams on shared memory.

#include "http/requests.hpp"
#include "on_asio/implementations.hpp"
#include "raw/ucx.hpp"

namespace bench::same_host {
namespace {

using on_asio::transport;
using ucx::release;

constexpr auto ucx_shared_memory = ucx::transport::shared_memory;

const on_asio::configuration local{.transport_type = transport::channel, .use_shared_memory = true};
const on_asio::configuration pipelined{
    .transport_type = transport::channel, .use_shared_memory = true, .pipelined = true};
const on_asio::configuration awaited{
    .transport_type = transport::channel, .name = "weft, each awaited", .use_shared_memory = true};
const on_asio::configuration on_tcp{.transport_type = transport::channel, .name = "weft on tcp", .pipelined = true};

const registration round_trip({
    .name = "local/round-trip",
    .title = "a 64-byte message and its echo",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_asio::round_trips(local)},
                {ucx::round_trips(release::newest, ucx_shared_memory), at_most(1.1)},
                {ucx::round_trips(release::system, ucx_shared_memory), under(1)},
                {on_asio::round_trips(on_tcp)}},
});

const registration sleeping({
    .name = "local/sleeping",
    .title = "a 64-byte round trip with busy_poll at 0",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_asio::round_trips(
                    {.transport_type = transport::channel, .use_shared_memory = true, .sleeping = true})},
                {on_asio::round_trips(on_asio::asio_tcp())}},
});

const registration among_idle({
    .name = "local/among-idle",
    .title = "a 64-byte round trip among 1,000 idle channels",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_asio::round_trips(
                    {.transport_type = transport::channel, .use_shared_memory = true, .idle_count = 1000})},
                {on_asio::round_trips(
                     {.transport_type = transport::channel, .name = "weft, alone", .use_shared_memory = true}),
                 under(1.1)}},
});

const registration rate({
    .name = "local/rate",
    .title = "64-byte messages, each send awaited",
    .reported_metric = thousands_per_second(),
    .entries = {{on_asio::messages(local)},
                {ucx::messages(release::newest, ucx_shared_memory), at_least(1)},
                {ucx::messages(release::system, ucx_shared_memory)},
                {on_asio::messages(on_tcp)}},
});

const registration immediate_rate({
    .name = "local/immediate-rate",
    .title = "64-byte messages, with try_send and try_receive",
    .reported_metric = thousands_per_second(),
    .entries = {{on_asio::immediate_messages(local)}, {ucx::messages(release::newest, ucx_shared_memory), at_least(2)}},
});

scenario make_large_transfer_scenario(const std::string& name, const std::string& work,
                                      implementation (*weft)(const on_asio::configuration&),
                                      implementation (*peer)(release, ucx::transport)) {
  return {.name = "local/" + name,
          .title = "1 MiB " + work + ", 4 outstanding",
          .reported_metric = mebibytes_per_second(),
          .entries = {{weft(pipelined)},
                      {peer(release::newest, ucx_shared_memory), at_least(0.95)},
                      {peer(release::system, ucx_shared_memory)},
                      {weft(awaited)},
                      {weft(on_tcp)}},
          .sizes = {mebibyte}};
}

const registration bandwidth(make_large_transfer_scenario("bandwidth", "messages", on_asio::messages, ucx::messages));
const registration put_bandwidth(make_large_transfer_scenario("put", "remote writes", on_asio::puts, ucx::puts));
const registration get_bandwidth(make_large_transfer_scenario("get", "remote reads", on_asio::gets, ucx::gets));

const registration sweep({
    .name = "local/sweep",
    .title = "messages in one direction",
    .reported_metric = mebibytes_per_second(),
    .entries = {{on_asio::messages(pipelined)}, {ucx::messages(release::newest, ucx_shared_memory), at_least(0.9)}},
    .sizes =
        [] {
          std::vector<std::size_t> sizes;
          for (std::size_t size = 8; size <= 64 * mebibyte; size *= 2) sizes.push_back(size);
          return sizes;
        }(),
});

const registration http({
    .name = "local/http",
    .title = "requests to a Beast server, on one connection",
    .reported_metric = thousands_per_second(),
    .entries = {{on_asio::http_requests({.transport_type = transport::stream, .use_shared_memory = true}, 1)},
                {on_asio::http_requests(on_asio::asio_tcp(), 1), at_least(5)}},
});

}  // namespace
}  // namespace bench::same_host
