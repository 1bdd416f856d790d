// An exchange as one `weft::rpc` call. The server checks the request and the client's memory, copies that memory back
// into a `writable`, and replies with the messages.

#pragma once

#include <weft/rpc.hpp>

#include "stress/soak/exchange.hpp"

namespace weft::test::soak {

struct exchange_request {
  exchange_header header;
  std::vector<std::string> messages;
  rpc::readable source;
  rpc::writable destination;
};

inline constexpr rpc::method<std::vector<std::string>(exchange_request)> exchange{"exchange"};

inline awaitable<void> call_by_rpc(fabric owner_fabric, address server_address, exchange_header header) {
  const exchange_data expected(header.seed);
  std::string copy(expected.memory.size(), '\0');
  const exchange_request request{header, expected.messages, rpc::readable(asio::buffer(expected.memory)),
                                 rpc::writable(asio::buffer(copy))};
  rpc::client client(owner_fabric, server_address);
  if (co_await client.async_call(exchange, request) != expected.messages)
    throw corruption_error("RPC reply does not match the expected messages");
  expect_same(copy, expected.memory, "rpc::writable data");
}

inline awaitable<void> serve_rpc(rpc::call& call, const exchange_request& request) {
  const exchange_data expected(request.header.seed);
  if (request.messages != expected.messages) throw corruption_error("RPC request does not match the expected messages");
  std::string memory(expected.memory.size(), '\0');
  co_await call.async_get(asio::buffer(memory), request.source, 0);
  expect_same(memory, expected.memory, "rpc::readable data");
  co_await call.async_put(asio::buffer(memory), request.destination, 0);
}

}  // namespace weft::test::soak
