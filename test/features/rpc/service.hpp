// The RPC service of the tests, which runs in this process or in a child process.

#pragma once

#include <weft/rpc.hpp>

#include "support/channels.hpp"

namespace weft::test {

struct operands {
  std::int64_t a;
  std::int64_t b;
};

struct transfer_request {
  rpc::readable source;
  rpc::writable destination;
  std::uint64_t offset;
};

struct count_request {
  std::uint32_t value_count;
  std::uint32_t size;
  bool should_fail;
};

inline constexpr rpc::method<std::int64_t(operands)> add{"add"};
inline constexpr rpc::method<std::string(std::string)> echo_text{"echo"};
inline constexpr rpc::method<std::string(std::uint32_t)> make_text{"make"};
/// Blocks until it is cancelled, or `service::unblock` is called with its number.
inline constexpr rpc::method<int(int)> block{"block"};
/// Copies all of `source` to `offset` in `destination`.
inline constexpr rpc::method<void(transfer_request)> copy{"copy"};
/// Fills `destination` with 'x' and reads `source`, in an endless loop.
inline constexpr rpc::method<void(transfer_request)> transfer_forever{"transfer forever"};
inline constexpr rpc::method<rpc::stream<std::string>(count_request)> count_up{"count"};

class service {
 public:
  service(const fabric& service_fabric, const address& bind_address, const rpc::server_options& options = {})
      : server(service_fabric, bind_address, options) {
    server.handle(add, [this](rpc::call& /*call*/, operands in) {
      ++add_count;
      return in.a + in.b;
    });
    server.handle(echo_text, [](rpc::call& /*call*/, std::string text) { return text; });
    server.handle(make_text, [this](rpc::call& /*call*/, std::uint32_t size) {
      ++make_text_count;
      return make_long_pattern(size);
    });
    server.handle(block, std::bind_front(&service::on_block, this));
    server.handle(copy, on_copy);
    server.handle(transfer_forever, on_transfer_forever);
    server.handle(count_up, std::bind_front(&service::on_count, this));
  }

  void unblock(int number) { blocked_calls.at(number)->expires_after(0s); }

  rpc::server server;
  int add_count = 0;
  int make_text_count = 0;
  int write_count = 0;
  int open_stream_count = 0;
  std::map<int, asio::steady_timer*> blocked_calls;
  std::optional<std::chrono::steady_clock::time_point> latest_deadline;

 private:
  awaitable<int> on_block(rpc::call& call, int number) {
    latest_deadline = call.deadline();
    asio::steady_timer timer(co_await asio::this_coro::executor, asio::steady_timer::time_point::max());
    blocked_calls[number] = &timer;
    co_await timer.async_wait(as_tuple_awaitable);
    blocked_calls.erase(number);
    if (timer.expiry() == asio::steady_timer::time_point::max()) throw std::runtime_error("cancelled");
    co_return number;
  }

  static awaitable<void> on_copy(rpc::call& call, transfer_request request) {
    std::string bytes(request.source.size(), '\0');
    co_await call.async_get(asio::buffer(bytes), request.source, 0);
    co_await call.async_put(asio::buffer(bytes), request.destination, request.offset);
  }

  static awaitable<void> on_transfer_forever(rpc::call& call, transfer_request request) {
    const std::string out(request.destination.size(), 'x');
    std::string in(request.source.size(), '\0');
    for (;;) {
      co_await call.async_put(asio::buffer(out), request.destination, 0);
      co_await call.async_get(asio::buffer(in), request.source, 0);
      // The client writes '!' only after its call has completed.
      if (in.contains('!')) std::abort();
    }
  }

  awaitable<void> on_count(rpc::call& /*call*/, count_request request, rpc::writer<std::string> out) {
    ++open_stream_count;
    const std::unique_ptr<int, void (*)(int*)> stream_count_guard(&open_stream_count, [](int* count) { --*count; });
    for (std::uint32_t index = 0; index < request.value_count; ++index) {
      std::string value = std::to_string(index);
      value.resize(std::max<std::size_t>(value.size(), request.size), '.');
      co_await out.async_write(value);
      ++write_count;
    }
    if (request.should_fail) throw rpc::failure(7, "stream failed");
  }
};

/// Prints its address, and drains on SIGTERM. Its peer timeout is disabled.
inline const child_process_entry rpc_server("rpc-server", [](const child_process_entry::arguments& arguments) {
  fabric_loop local_loop;
  service local_service(local_loop.fabric, address::parse(arguments.at(0)), {.peer_timeout = 0s});
  asio::signal_set signals(local_loop.context, SIGTERM);
  signals.async_wait([&](error_code /*ec*/, int /*number*/) { local_service.server.async_shutdown(asio::detached); });
  local_service.server.async_run(asio::detached);
  child_process_entry::print_line(local_service.server.local_address().to_string());
  local_loop.context.run();
  child_process_entry::print_line(std::to_string(local_service.add_count));
});

/// A service and a client on one fabric.
class rpc_loop : public log_capture, public channel_loop {
 public:
  explicit rpc_loop(const rpc::server_options& server_options = {})
      : channel_loop(make_options()),
        local_service(fabric, get_ephemeral_address(), server_options),
        client(fabric, local_service.server.local_address()) {}

  template <class Reply, class Request>
  auto call(const rpc::method<Reply(Request)>& remote_method, const std::type_identity_t<Request>& request) {
    return wait_for_result(client.async_call(remote_method, request, as_pending));
  }

  template <class Reply, class Request>
  error_code get_call_error(const rpc::method<Reply(Request)>& remote_method,
                            const std::type_identity_t<Request>& request) {
    return wait(client.async_call(remote_method, request, as_pending));
  }

  service local_service;
  pending<error_code> running = local_service.server.async_run(as_pending);
  rpc::client client;
};

}  // namespace weft::test
