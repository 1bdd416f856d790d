// weft::rpc.

#include "on_asio/calls.hpp"

#include "raw/rpc_peers.hpp"
#include "raw/ucx.hpp"

namespace bench::calls {
namespace {

on_asio::configuration on_tcp(std::string name) {
  return {.transport_type = on_asio::transport::channel, .name = std::move(name)};
}
on_asio::configuration on_shm(std::string name) {
  return {.transport_type = on_asio::transport::channel, .name = std::move(name), .use_shared_memory = true};
}

const registration single_call({
    .name = "rpc/one",
    .title = "64-byte calls, one at a time",
    .reported_metric = thousands_per_second(),
    .entries = {{on_asio::small_calls(on_tcp("weft"))},
                {rpc_peers::grpc(1), at_least(3)},
                {rpc_peers::capn_proto(1)},
                {on_asio::round_trips(on_tcp("a channel's round trips")), at_least(0.834)},
                {on_asio::small_calls(on_tcp("weft, with deadlines"), {.deadline = true}), under(1.1)},
                {on_asio::small_calls(on_tcp("weft, a coroutine handler"), {.coroutine_handler = true})}},
});

const registration concurrent_calls({
    .name = "rpc/many",
    .title = "64-byte calls, 64 outstanding",
    .reported_metric = thousands_per_second(),
    .entries = {{on_asio::small_calls(on_tcp("weft"), {.depth = 64})},
                {rpc_peers::grpc(64), at_least(20)},
                {rpc_peers::capn_proto(64)},
                {on_asio::small_calls(on_tcp("weft, with deadlines"), {.depth = 64, .deadline = true}), under(1.1)},
                {on_asio::small_calls(on_tcp("weft, a coroutine handler"), {.depth = 64, .coroutine_handler = true}),
                 at_most(1.25)}},
});

const registration concurrent_shared_memory_calls({
    .name = "rpc/local-many",
    .title = "64-byte calls on shared memory, 64 outstanding",
    .reported_metric = thousands_per_second(),
    .entries = {{on_asio::small_calls(on_shm("weft"), {.depth = 64})},
                {ucx::messages(ucx::release::newest, ucx::transport::shared_memory), at_least(0.25)},
                {on_asio::small_calls(on_shm("weft, a coroutine handler"), {.depth = 64, .coroutine_handler = true}),
                 at_most(1.25)}},
});

using configuration_factory = on_asio::configuration (*)(std::string name);

scenario make_style_scenario(const std::string& name, configuration_factory make_config) {
  const auto make_entry = [&](const std::string& entry_name, on_asio::call_style style) {
    style.depth = 64;
    return entry{on_asio::small_calls(make_config(entry_name), style)};
  };
  return {
      .name = name,
      .title = "64-byte calls, 64 outstanding, through each interface",
      .reported_metric = thousands_per_second(),
      .entries = {
          make_entry("weft", {}), make_entry("callbacks", {.callbacks = true}),
          make_entry("with_timeout", {.deadline = true}), make_entry("four server threads", {.server_threads = 4}),
          make_entry("four server threads, a coroutine handler", {.coroutine_handler = true, .server_threads = 4})}};
}

scenario make_size_scenario(const std::string& name, configuration_factory make_config) {
  return {.name = name,
          .title = "calls that echo a string, and streams of strings",
          .reported_metric = thousands_per_second(),
          .entries = {{on_asio::sized_calls(make_config("calls, 16 outstanding"), {.depth = 16})},
                      {on_asio::sized_calls(make_config("calls, one at a time"), {})},
                      {on_asio::stream_values(make_config("a stream's values"))},
                      {on_asio::round_trips(make_config("a channel's round trips"))}},
          .sizes = {100, 3000, 700 * kibibyte}};
}

const registration tcp_styles(make_style_scenario("rpc/styles", on_tcp));
const registration shared_memory_styles(make_style_scenario("rpc/local-styles", on_shm));
const registration tcp_sizes(make_size_scenario("rpc/sizes", on_tcp));
const registration shared_memory_sizes(make_size_scenario("rpc/local-sizes", on_shm));

const registration shared_memory_calls({
    .name = "rpc/local",
    .title = "a 64-byte call on shared memory",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_asio::small_calls(on_shm("weft"))},
                {on_asio::round_trips(on_shm("a channel's round trip")), at_most(2)},
                {on_asio::small_calls(on_shm("weft, with deadlines"), {.deadline = true})},
                {on_asio::small_calls(on_shm("weft, a coroutine handler"), {.coroutine_handler = true})}},
});

const registration calls_with_metadata({
    .name = "rpc/local-metadata",
    .title = "a 64-byte call on shared memory, with one metadata entry and one interceptor",
    .reported_metric = microseconds_per_operation(),
    .entries = {{on_asio::small_calls(on_shm("weft"), {.metadata = true})},
                {on_asio::small_calls(on_shm("without either")), at_most(1.15)}},
});

const registration client_stream({
    .name = "rpc/client-stream",
    .title = "64-byte values on a client stream",
    .reported_metric = thousands_per_second(),
    .entries = {{on_asio::client_stream_values(on_tcp("weft"), false)},
                {rpc_peers::grpc_client_stream(), at_least(10)}},
});

const registration immediate_client_stream({
    .name = "rpc/immediate-client-stream",
    .title = "64-byte values on a client stream, with try_write and try_read",
    .reported_metric = thousands_per_second(),
    .entries = {{on_asio::client_stream_values(on_tcp("weft"), true)}, {rpc_peers::grpc_client_stream(), at_least(10)}},
});

const registration large_calls({
    .name = "rpc/writable",
    .title = "calls that each put 1 MiB into a writable, 4 outstanding",
    .reported_metric = mebibytes_per_second(),
    .entries = {{on_asio::writable_calls(on_tcp("weft"))},
                {on_asio::puts({.transport_type = on_asio::transport::channel, .name = "bare puts", .pipelined = true}),
                 at_least(0.85)}},
    .sizes = {mebibyte},
});

}  // namespace
}  // namespace bench::calls
