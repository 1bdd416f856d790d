// Data acquisition fan-in: one listener on every NIC port distributes the senders over worker threads.

#include <weft/weft.hpp>

#include <boost/asio/experimental/awaitable_operators.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <list>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/output.hpp"
#include "common/program.hpp"
#include "daq/collect/worker.hpp"

namespace asio = boost::asio;

namespace {

using std::chrono::steady_clock;

struct settings {
  std::string address = "0.0.0.0:12347";
  unsigned thread_count = 2;
  std::size_t block_count = 4;
  double interval = 1;
  double timeout = 10;
};

std::chrono::milliseconds from_seconds(double seconds) {
  return std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

/// The sum of the counters of all workers' fabrics at one time.
struct stats_snapshot {
  explicit stats_snapshot(const std::list<daq::worker>& workers) {
    for (const daq::worker& worker : workers) {
      for (const weft::port_stats& port : worker.get_fabric().stats().ports) {
        sender_count += port.connections;
        fragment_count += port.traffic.messages_received;
        if (port.traffic.bytes_received > 0) bytes_by_port[port.domain] += port.traffic.bytes_received;
      }
    }
  }

  steady_clock::time_point time = steady_clock::now();
  std::uint64_t sender_count = 0;
  std::uint64_t fragment_count = 0;
  std::map<std::string, std::uint64_t> bytes_by_port;
};

asio::awaitable<void> print_rates(const std::list<daq::worker>& workers, std::chrono::milliseconds interval) {
  asio::steady_timer timer(co_await asio::this_coro::executor);
  for (stats_snapshot previous(workers);;) {
    timer.expires_after(interval);
    co_await timer.async_wait(asio::deferred);
    stats_snapshot current(workers);
    const double seconds = std::chrono::duration<double>(current.time - previous.time).count();
    const auto to_rate = [&](std::uint64_t count) { return static_cast<double>(count) / seconds; };
    std::string line = sample::format_text("{} senders, {:.0f} fragments/s", current.sender_count,
                                           to_rate(current.fragment_count - previous.fragment_count));
    for (const auto& [port, bytes] : current.bytes_by_port) {
      line += sample::format_text(", {} {:.1f} MiB/s", port, to_rate(bytes - previous.bytes_by_port[port]) / (1 << 20));
    }
    sample::print_line(stdout, "{}", line);
    previous = std::move(current);
  }
}

asio::awaitable<void> accept_senders(weft::channel_listener& listener, std::list<daq::worker>& workers) {
  for (;;) {
    weft::channel sender = co_await listener.async_accept();
    std::ranges::find(workers, sender.get_fabric(), &daq::worker::get_fabric)->add_sender(std::move(sender));
  }
}

asio::awaitable<void> run_collector(weft::fabric fabric, weft::fabric_options worker_options, settings options) {
  using asio::experimental::awaitable_operators::operator||;

  std::list<daq::worker> workers;
  std::vector<weft::fabric> fabrics;
  while (fabrics.size() < options.thread_count)
    fabrics.push_back(workers.emplace_back(worker_options, options.block_count).get_fabric());

  weft::channel_listener listener(
      fabric, weft::address::parse(options.address),
      {.peer_timeout = from_seconds(options.timeout), .max_message_size = daq::max_fragment_size});
  listener.spread_over(fabrics);
  asio::signal_set signals(fabric.get_executor(), SIGINT, SIGTERM);
  sample::print_line(stdout, "listening on {}", listener.local_address().to_string());
  co_await (signals.async_wait(asio::use_awaitable) || accept_senders(listener, workers) ||
            print_rates(workers, from_seconds(options.interval)));

  signals.clear();
  sample::print_line(stdout, "draining; a second signal terminates the program immediately");
  listener.close();
  for (daq::worker& worker : workers) worker.drain();
  daq::worker::summary total;
  for (daq::worker& worker : workers) {
    const auto [received, lost_senders] = worker.join();  // Blocking is safe: this thread has no other work.
    total.received += received;
    total.lost_senders += lost_senders;
  }
  sample::print_line(stdout, "received {}; {} senders lost", total.received.to_string(), total.lost_senders);
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::program program(sample::program::kind::draining_server, "weft-daq-collect",
                          "Receives and checks the fragments of weft-daq-send. SIGTERM or Ctrl-C ends the run after "
                          "all fragments in flight have been received.");
  sample::command& command_line = program.get_command_line();
  command_line
      .add_option("ADDRESS", &options.address,
                  "HOST:PORT; 0.0.0.0 listens on every NIC port, port 0 selects a free port")
      .show_default();
  command_line.add_option("--threads", &options.thread_count, "Number of worker threads")
      .check_range(1, 256)
      .show_default();
  command_line.add_option("--blocks", &options.block_count, "Number of 8 MiB blocks per thread")
      .check_range(1, 4096)
      .show_default();
  command_line.add_option("--interval", &options.interval, "Interval between rate reports in seconds")
      .check_real_range(0.01, 3600)
      .show_default();
  command_line.add_option("--timeout", &options.timeout, "Peer timeout in seconds for each sender")
      .check_real_range(0.02, 3600)
      .show_default();
  return program.run(argc, argv, [&](weft::fabric fabric) {
    return run_collector(std::move(fabric), program.get_fabric_options(), options);
  });
}
