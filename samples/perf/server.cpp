#include "perf/server.hpp"

#include <boost/asio/detached.hpp>
#include <boost/asio/steady_timer.hpp>

#include <atomic>
#include <deque>

#include "common/output.hpp"
#include "common/tcp.hpp"
#include "perf/calls.hpp"
#include "perf/links.hpp"
#include "perf/payload.hpp"
#include "perf/stopwatch.hpp"
#include "perf/task_group.hpp"
#include "perf/worker.hpp"

namespace perf {
namespace {

constexpr unsigned max_clients = 256;

/// Echoes each message of a latency test. In a bandwidth test, acknowledges the final message with its first byte.
template <class Link>
asio::awaitable<void> serve_messages(buffered_link<Link>& connection, bytes slot, const plan& test_plan) {
  const bool echoes = test_plan.get_test().is_latency;
  for (;;) {
    const std::uint64_t sequence = connection.sequence++;
    co_await connection.link.receive(slot);
    if (test_plan.check) verify_pattern(slot, sequence);
    if (echoes || slot[0] == final_message_flag) co_await connection.link.send(echoes ? slot : slot.first(1));
  }
}

asio::awaitable<void> measure_cpu_usage(control_connection& client, double& cpu_percent) {
  co_await client.expect_line("start");
  const stopwatch watch;
  co_await client.expect_line("stop");
  cpu_percent = watch.get_cpu_percent();
}

asio::awaitable<void> run_until_stopped(control_connection& client, coroutines work) {
  double cpu_percent = 0;
  work.push_back(measure_cpu_usage(client, cpu_percent));
  co_await wait_for_first_task(std::move(work));
  co_await client.send_line(std::to_string(cpu_percent));
  co_await client.expect_line("nothing");  // The client must close first: destroying a grant can reset a connection.
}

asio::awaitable<void> serve_calls(weft::fabric fabric, control_connection& client, std::string host, plan test_plan) {
  std::deque<weft::rpc::server> servers;
  coroutines work;
  while (servers.size() < test_plan.connection_count) {
    weft::rpc::server& server = servers.emplace_back(call_link::listen(fabric, host, test_plan));
    work.push_back(server.async_run(asio::use_awaitable));
    co_await client.send_line(server.local_address().to_string());
  }
  co_await run_until_stopped(client, std::move(work));
}

template <class Link>
asio::awaitable<void> serve_plan(weft::fabric fabric, control_connection& client, std::string host, plan test_plan) {
  std::deque<buffered_link<Link>> connections;
  while (connections.size() < test_plan.connection_count) {
    Link link = co_await Link::accept(fabric, client, host);
    connections.emplace_back(fabric, std::move(link), test_plan);
  }

  coroutines work;
  for (buffered_link<Link>& connection : connections) {
    for (std::size_t index = 0; index < test_plan.get_queue_depth(); ++index) {
      fill_pattern(connection.get_slot(index), index);
      if (test_plan.get_test().operation == operation_type::send)
        work.push_back(serve_messages(connection, connection.get_slot(index), test_plan));
    }
    if (test_plan.get_test().operation == operation_type::send) continue;
    if constexpr (has_remote_access<Link>)
      connection.grant = connection.link.socket.expose(to_buffer(connection.memory), weft::remote_access::read_write);
    // The event loop busy-polls only with a pending operation, so keep one to serve remote accesses promptly.
    work.push_back(serve_messages(connection, connection.get_slot(0), test_plan));
    co_await client.send_line(connection.grant.ticket().to_string());
  }
  co_await run_until_stopped(client, std::move(work));
}

asio::awaitable<void> serve_client(weft::fabric fabric, control_connection client, std::string host,
                                   std::atomic<unsigned>& client_count) {
  std::string error_message;
  try {
    if (++client_count > max_clients) {
      throw std::runtime_error(sample::format_text("client count exceeds limit {}", max_clients));
    }
    client.set_socket_options();
    const plan test_plan = plan::parse(co_await client.receive_line());
    const auto serve_on = [&]<class Link>(std::type_identity<Link>) {
      return serve_plan<Link>(fabric, client, host, test_plan);
    };
    auto work = test_plan.get_test().operation == operation_type::call ? serve_calls(fabric, client, host, test_plan)
                                                                       : with_link(test_plan.get_transport(), serve_on);
    co_await std::move(work);
  } catch (const control_connection::peer_closed&) {
    // The normal end of a client.
  } catch (const std::exception& failure) {
    error_message = sample::get_error_message(failure);
  }
  --client_count;
  if (error_message.empty()) co_return;
  sample::print_line(stderr, "a test has failed: {}", error_message);
  co_await client.send_line(std::string(control_connection::error_prefix) + error_message);
}

}  // namespace

asio::awaitable<void> run_server(weft::fabric_options options, weft::address address, std::size_t thread_count) {
  using asio::ip::tcp;
  std::atomic<unsigned> client_count = 0;
  std::deque<worker> workers;
  while (workers.size() < thread_count) workers.emplace_back(options);

  const auto executor = co_await asio::this_coro::executor;
  tcp::acceptor acceptor = sample::listen_on_tcp(executor, address);
  sample::print_line(stdout, "listening on {}", weft::address(acceptor.local_endpoint()).to_string());
  asio::steady_timer timer(executor);
  for (std::size_t index = 0;; ++index) {
    worker& selected = workers[index % thread_count];
    auto [ec, socket] = co_await acceptor.async_accept(selected.fabric.get_executor(), asio::as_tuple(asio::deferred));
    if (!ec) {
      asio::co_spawn(selected.context,
                     serve_client(selected.fabric, control_connection(std::move(socket)), address.host(), client_count),
                     asio::detached);
      continue;
    }
    sample::print_line(stderr, "cannot accept a client: {}", ec.message());
    timer.expires_after(std::chrono::seconds(1));
    co_await timer.async_wait(asio::deferred);
  }
}

}  // namespace perf
