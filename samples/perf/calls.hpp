// The RPC tests. A request carries its payload as a `readable`, which the handler reads. The reply is empty.

#pragma once

#include <weft/rpc.hpp>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "perf/control.hpp"
#include "perf/links.hpp"
#include "perf/payload.hpp"

namespace perf {

struct delivery {
  std::uint64_t slot = 0;  ///< The index of the server's destination buffer.
  std::uint64_t sequence = 0;
  weft::rpc::readable data;
};

inline constexpr weft::rpc::method<void(delivery)> deliver{"perf.deliver"};

struct call_link {
  static weft::rpc::server listen(const weft::fabric& fabric, const std::string& host, const plan& test_plan) {
    struct buffers {
      std::vector<std::byte> memory;
      std::optional<weft::memory_region> region{};
    };
    const auto state =
        std::make_shared<buffers>(buffers{std::vector<std::byte>(test_plan.size * test_plan.get_queue_depth())});
    state->region.emplace(fabric, to_buffer(state->memory));

    weft::rpc::server server(fabric, weft::address(host, 0));
    // NOLINTBEGIN(cppcoreguidelines-avoid-capturing-lambda-coroutines): the server keeps it.
    server.handle(deliver,
                  [state, size = test_plan.size, depth = test_plan.get_queue_depth(), check = test_plan.check](
                      weft::rpc::call& call, delivery request) -> asio::awaitable<void> {
                    if (request.data.size() == 0) co_return;
                    const bytes slot = bytes(state->memory).subspan(request.slot % depth * size, size);
                    co_await call.async_get(to_buffer(slot), request.data, 0);
                    if (check) verify_pattern(slot, request.sequence);
                  });
    // NOLINTEND(cppcoreguidelines-avoid-capturing-lambda-coroutines)
    return server;
  }

  static asio::awaitable<call_link> connect(weft::fabric fabric, control_connection& server,
                                            const std::vector<std::string>& hosts) {
    const std::uint16_t port = weft::address::parse(co_await server.receive_line()).port();
    weft::rpc::client client(fabric, weft::address(hosts.front(), port));
    const delivery empty_request;
    co_await client.async_call(deliver, empty_request, make_timeout_token());  // The first call connects.
    co_return call_link{std::move(client)};
  }

  weft::rpc::client socket;
};

}  // namespace perf
