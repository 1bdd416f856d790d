#include "perf/client.hpp"

#include <boost/asio/connect.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_future.hpp>

#include <unistd.h>

#include <deque>
#include <future>
#include <latch>

#include "common/output.hpp"
#include "perf/driver.hpp"
#include "perf/stopwatch.hpp"
#include "perf/task_group.hpp"
#include "perf/worker.hpp"

namespace perf {
namespace {

using namespace std::chrono_literals;

/// State shared by the threads while one size is measured.
struct sweep_step {
  sweep_step(const client_settings& client_options, std::size_t size)
      : settings(client_options),
        test_plan(client_options.test_plan),
        thread_counters(client_options.thread_count),
        warm_up_latch(static_cast<std::ptrdiff_t>(client_options.thread_count)) {
    test_plan.size = size;
  }

  const client_settings& settings;
  plan test_plan;
  std::deque<counters> thread_counters;
  std::latch warm_up_latch;
};

asio::awaitable<control_connection> connect_to_server(const client_settings& settings) {
  using asio::ip::tcp;
  const auto executor = co_await asio::this_coro::executor;
  tcp::resolver resolver(executor);
  tcp::socket socket(executor);
  try {
    const std::string port = std::to_string(settings.port);
    const auto endpoints = co_await resolver.async_resolve(settings.hosts.front(), port, asio::deferred);
    co_await asio::async_connect(socket, endpoints, weft::with_timeout(executor, 30s));
  } catch (const boost::system::system_error& failure) {
    throw std::runtime_error(sample::format_text("cannot reach weft-perf at port {} of {}: {}", settings.port,
                                                 settings.hosts.front(), failure.code().message()));
  }
  control_connection control(std::move(socket));
  control.set_socket_options();
  co_return control;
}

template <class Link>
asio::awaitable<void> run_drivers(std::deque<buffered_link<Link>>& connections, const plan& test_plan,
                                  run_length length, counters& thread_totals) {
  coroutines work;
  for (buffered_link<Link>& connection : connections)
    work.push_back(driver<Link>::run(connection, test_plan, length, thread_totals));
  return wait_for_all_tasks(std::move(work));
}

asio::awaitable<void> wait_for_latch(std::latch& latch) {
  asio::steady_timer timer(co_await asio::this_coro::executor);
  for (latch.count_down(); !latch.try_wait();) {
    timer.expires_after(100us);
    co_await timer.async_wait(asio::deferred);
  }
}

template <class Link>
asio::awaitable<void> warm_up_and_run(std::deque<buffered_link<Link>>& connections, control_connection& server,
                                      sweep_step& step, counters& thread_totals, result& test_result) {
  const client_settings& client_options = step.settings;
  const run_length measured_length = client_options.iterations ? run_length{.iterations = *client_options.iterations}
                                                               : run_length{.seconds = client_options.seconds};
  const run_length warm_up = client_options.warm_up
                                 ? run_length{*client_options.warm_up}
                                 : run_length{measured_length.iterations / 10, measured_length.seconds / 10};
  counters ignored;
  if (warm_up.iterations > 0) co_await run_drivers(connections, step.test_plan, warm_up, ignored);
  co_await wait_for_latch(step.warm_up_latch);

  co_await server.send_line("start");
  const stopwatch watch;
  co_await run_drivers(connections, step.test_plan, measured_length, thread_totals);
  test_result.seconds = watch.get_elapsed_seconds();
  test_result.client_cpu = watch.get_cpu_percent();
}

template <class Link>
asio::awaitable<result> run_thread(weft::fabric fabric, sweep_step& step, counters& thread_totals) {
  control_connection server = co_await connect_to_server(step.settings);
  co_await server.send_line(step.test_plan.to_string());
  std::deque<buffered_link<Link>> connections;
  while (connections.size() < step.test_plan.connection_count) {
    Link link = co_await Link::connect(fabric, server, step.settings.hosts);
    connections.emplace_back(fabric, std::move(link), step.test_plan);
  }
  for (buffered_link<Link>& connection : connections) {
    if (step.test_plan.get_test().is_remote_access())
      connection.ticket = weft::ticket::parse(co_await server.receive_line());
  }

  result test_result{.provider = connections.front().link.socket.provider()};
  coroutines work;
  work.push_back(warm_up_and_run(connections, server, step, thread_totals, test_result));
  // The server sends only errors, which an rdm_endpoint would not report.
  work.push_back(server.expect_line("nothing"));
  co_await wait_for_first_task(std::move(work));
  co_await server.send_line("stop");
  const std::string server_cpu_text = co_await server.receive_line();
  test_result.server_cpu = std::strtod(server_cpu_text.c_str(), nullptr);
  co_return test_result;
}

/// Shows the progress on stderr until all threads have ended, or one has failed.
asio::awaitable<result> collect_results(std::vector<std::future<result>> threads, const sweep_step& step) {
  const bool shows_progress = step.settings.progress || ::isatty(STDERR_FILENO) != 0;
  asio::steady_timer timer(co_await asio::this_coro::executor);
  result combined;
  for (unsigned ticks = 0; !threads.empty(); ++ticks) {
    timer.expires_after(25ms);
    co_await timer.async_wait(asio::deferred);
    std::erase_if(threads, [&](std::future<result>& future) {
      if (future.wait_for(0s) != std::future_status::ready) return false;
      result thread_result = future.get();
      if (thread_result.seconds > combined.seconds)
        combined = std::move(thread_result);  // The longest thread's CPU figures cover the others too.
      return true;
    });
    combined.operations = 0;
    for (const counters& thread_totals : step.thread_counters) combined.operations += thread_totals.operations;
    if (shows_progress && ticks % 10 == 0)
      sample::print_text(stderr, sample::format_text("{} bytes: {} done\r", step.test_plan.size, combined.operations));
  }
  if (shows_progress) sample::print_text(stderr, sample::format_text("{:50}\r", ""));
  for (const counters& thread_totals : step.thread_counters) combined.latency += thread_totals.latency;
  co_return combined;
}

}  // namespace

asio::awaitable<void> run_client(weft::fabric_options options, client_settings settings) {
  std::deque<sweep_step> steps;  // They outlive the workers.
  for (const std::size_t size : settings.sizes) steps.emplace_back(settings, size).test_plan.validate();
  std::deque<worker> workers;
  while (workers.size() < settings.thread_count) workers.emplace_back(options);

  for (sweep_step& step : steps) {
    std::vector<std::future<result>> threads;
    for (std::size_t index = 0; index < workers.size(); ++index) {
      const auto run_on = [&]<class Link>(std::type_identity<Link>) {
        return run_thread<Link>(workers[index].fabric, step, step.thread_counters[index]);
      };
      auto work = step.test_plan.get_test().operation == operation_type::call
                      ? run_on(std::type_identity<call_link>())
                      : with_link(step.test_plan.get_transport(), run_on);
      threads.push_back(asio::co_spawn(workers[index].context, std::move(work), asio::use_future));
    }
    const result test_result = co_await collect_results(std::move(threads), step);
    print_result(settings.output_format, step.test_plan, settings.thread_count, test_result, &step == &steps.front());
  }
}

}  // namespace perf
