// Device memory in the `readable` and `writable` of a call, and in the buffers of its handler.

#include <weft/rpc.hpp>

#include "stress/cuda/gpu.hpp"

namespace weft::test {
namespace {

struct copy_arguments {
  rpc::readable source;
  rpc::writable destination;
};

constexpr rpc::method<void(copy_arguments)> copy_memory{"copy"};

awaitable<void> copy_through(rpc::call& call, copy_arguments request, asio::mutable_buffer buffer) {
  co_await call.async_get(asio::buffer(buffer, request.source.size()), request.source, 0);
  co_await call.async_put(asio::buffer(buffer, request.source.size()), request.destination, 0);
}

using CudaCalls = cuda_fixture;

TEST_F(CudaCalls, EitherSideMayHaveDeviceMemory) {
  const test_memory server_host(fabric, memory_kind::host);
  const test_memory server_device(fabric, memory_kind::device);
  asio::mutable_buffer server_buffer;
  rpc::server server(fabric, get_ephemeral_address());
  server.handle(copy_memory,
                [&](rpc::call& call, copy_arguments request) { return copy_through(call, request, server_buffer); });
  const auto served = server.async_run(as_pending);
  rpc::client client(fabric, server.local_address());

  for (const memory_kind client_kind : {memory_kind::host, memory_kind::device}) {
    const test_memory source(fabric, client_kind, pattern);
    const test_memory destination(fabric, client_kind);
    const auto start_call = [&](std::size_t size, std::size_t offset) {
      return client.async_call(
          copy_memory, {rpc::readable(source.get_buffer(size, offset)), rpc::writable(destination.get_buffer(size))},
          as_pending);
    };
    std::size_t offset = 0;
    for (const test_memory* memory : {&server_host, &server_device}) {
      server_buffer = memory->get_buffer();
      for (const std::size_t size : {std::size_t{100}, 3 * large_message_size}) {
        wait_for_result(start_call(size, ++offset));
        EXPECT_TRUE(destination.read(size) == pattern.substr(offset, size)) << size;
      }
    }
    for (int step_count = 1; step_count < 1000; step_count *= 4) {
      const auto cancelled = start_call(test_memory_size, 0);
      run_steps(step_count, cancelled);
      cancelled.cancel();
      EXPECT_THAT(wait(cancelled), testing::AnyOf(Is(success), Is(asio::error::operation_aborted)));
      destination.write(std::string(test_memory_size, 'x'));
      wait_for_result(start_call(1, 0));
      EXPECT_EQ(destination.read().find_first_not_of('x', 1), std::string::npos);
    }
    if (!controls || (client_kind == memory_kind::device && !log_contains("pinned host memory")))
      continue;  // A NIC needs no copy.
    // The only copy is that of the handler's mirror, or that of the client's grant.
    server_buffer = (client_kind == memory_kind::host ? server_device : server_host).get_buffer();
    const auto paused = start_paused([&] { return start_call(100, 0); });
    paused.cancel();
    if (client_kind == memory_kind::host) {
      EXPECT_THAT(wait(paused), Is(asio::error::operation_aborted));
      run_for(20ms);
      set_paused(false);
    } else {
      EXPECT_THAT(resume_and_wait(paused), Is(asio::error::operation_aborted));
    }
  }
  server.close();
  wait(served);
}

}  // namespace
}  // namespace weft::test
