// An MPI job that stores its data in weft-data-server processes, which may start before or after it, or restart.
//
// The thread runs the io_context during each phase, and MPI calls between phases.

#include <weft/weft.hpp>

#include <mpi.h>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/use_future.hpp>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "common/command_line.hpp"
#include "common/output.hpp"
#include "common/tls_options.hpp"
#include "data-server/protocol.hpp"

namespace asio = boost::asio;

namespace {

struct settings {
  std::vector<std::string> servers;
  std::vector<std::string> contact_files;
  weft::fabric_options fabric;
  unsigned round_count = 3;
  std::size_t word_count = 8192;
  unsigned timeout = 60;
  bool step = false;
  bool mpi_first = false;
};

/// One rank's block in one server's memory.
class remote_block {
 public:
  remote_block(const weft::fabric& fabric, const weft::address& server, std::size_t index, const settings& options)
      : endpoint_(fabric),
        server_(endpoint_.add_peer(server)),
        offset_(data_server::data_offset + index * options.word_count * sizeof(std::uint64_t)),
        size_(options.word_count * sizeof(std::uint64_t)),
        timeout_(options.timeout) {}

  /// Writes `data`, reads it back and increments the server's counter.
  asio::awaitable<void> store(const std::vector<std::uint64_t>& data) {
    co_await retry_across_restarts([&] { return store_once(data); });
  }

  asio::awaitable<std::uint64_t> read_counter() {
    return retry_across_restarts([this] { return fetch_add(0); });
  }

  [[nodiscard]] unsigned get_ticket_count() const { return ticket_count_; }

 private:
  /// Runs `step`, which needs the ticket, and retries with a new ticket if the server has restarted.
  template <class Step>
  asio::awaitable<std::uint64_t> retry_across_restarts(Step step) {
    for (deadline_ = std::chrono::steady_clock::now() + timeout_;; has_ticket_ = false) {
      try {
        if (!has_ticket_) co_await obtain_ticket();
        co_return co_await step();
      } catch (const boost::system::system_error& failure) {
        const weft::error_code ec = failure.code();
        const bool may_have_restarted =
            ec == asio::error::access_denied || ec == asio::error::connection_reset || ec == asio::error::timed_out;
        if (may_have_restarted && std::chrono::steady_clock::now() < deadline_) continue;
        throw std::runtime_error("server " + server_.address().to_string() + ", over " + endpoint_.provider() + ": " +
                                 ec.message());
      }
    }
  }

  [[nodiscard]] auto make_timeout_token() const {
    return weft::with_timeout(deadline_ - std::chrono::steady_clock::now());
  }

  asio::awaitable<void> obtain_ticket() {
    std::string text(512, '\0');
    const weft::match reply = weft::match::tag(data_server::ticket_reply).from(server_);
    co_await endpoint_.async_send_to(asio::const_buffer(), server_, data_server::ticket_request, make_timeout_token());
    // A request is lost if the server exits, so use a short timeout and let the caller retry.
    const weft::envelope envelope =
        co_await endpoint_.async_receive_from(asio::buffer(text), reply, weft::with_timeout(std::chrono::seconds(2)));
    const weft::ticket ticket = weft::ticket::parse(text.substr(0, envelope.size));
    if (offset_ + size_ > ticket.size()) {
      throw std::runtime_error(sample::format_text("block end {} exceeds the server's memory size {}; raise its --size",
                                                   offset_ + size_, ticket.size()));
    }
    if (ticket.to_string() != ticket_.to_string()) ++ticket_count_;
    ticket_ = ticket;
    has_ticket_ = true;
  }

  asio::awaitable<std::uint64_t> store_once(const std::vector<std::uint64_t>& data) {
    std::vector<std::uint64_t> read_back(data.size());
    co_await endpoint_.async_put(asio::buffer(data), server_, ticket_, offset_, make_timeout_token());
    co_await endpoint_.async_get(asio::buffer(read_back), server_, ticket_, offset_, make_timeout_token());
    if (read_back != data)
      throw std::runtime_error("the data of a get differs from the preceding put; does another job use the server?");
    co_return co_await fetch_add(1);
  }

  /// Returns the previous value of the server's counter.
  asio::awaitable<std::uint64_t> fetch_add(std::uint64_t addend) {
    co_return co_await endpoint_.async_fetch_add(server_, ticket_, data_server::counter_offset, addend,
                                                 make_timeout_token());
  }

  weft::rdm_endpoint endpoint_;
  weft::peer server_;
  std::size_t offset_;
  std::size_t size_;
  std::chrono::seconds timeout_;
  std::chrono::steady_clock::time_point deadline_;
  weft::ticket ticket_;
  bool has_ticket_ = false;
  unsigned ticket_count_ = 0;
};

asio::awaitable<std::vector<weft::address>> find_servers(const settings& options) {
  std::vector<weft::address> servers;
  std::ranges::transform(options.servers, std::back_inserter(servers),
                         [](const std::string& text) { return weft::address::parse(text); });
  const auto executor = co_await asio::this_coro::executor;
  for (const std::string& file : options.contact_files) {
    const auto timeout_token = weft::with_timeout(executor, std::chrono::seconds(options.timeout), asio::use_awaitable);
    try {
      co_await weft::async_wait_for_contact_file(executor, file, timeout_token);
    } catch (const boost::system::system_error& failure) {
      throw std::runtime_error("waiting for " + file + ": " + failure.code().message());
    }
    std::ranges::copy(weft::read_contact_file(file), std::back_inserter(servers));
  }
  co_return servers;
}

/// Runs `context` until `phase` completes. weft's background work does not keep it running.
template <class T>
T run_phase(asio::io_context& context, asio::awaitable<T> phase) {
  auto result = asio::co_spawn(context, std::move(phase), asio::use_future);
  context.restart();
  context.run();
  return result.get();
}

void run_rank(asio::io_context& context, const weft::fabric& fabric, const settings& options) {
  int rank = 0;
  int rank_count = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
  const auto rank_index = static_cast<std::size_t>(rank);
  if (rank == 0) sample::print_line(stdout, "{} ranks started", rank_count);

  const std::vector<weft::address> servers = run_phase(context, find_servers(options));
  remote_block block(fabric, servers[rank_index % servers.size()], rank_index / servers.size(), options);
  std::vector<std::uint64_t> data(options.word_count);
  for (unsigned round = 1; round <= options.round_count; ++round) {
    std::iota(data.begin(), data.end(), std::uint64_t{rank_index} << 48U | std::uint64_t{round} << 32U);
    run_phase(context, block.store(data));
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) sample::print_line(stdout, "round {} verified", round);
    if (std::string line; rank == 0 && options.step && round < options.round_count) std::getline(std::cin, line);
    MPI_Barrier(MPI_COMM_WORLD);
  }

  const std::uint64_t count = run_phase(context, block.read_counter());
  const unsigned local_ticket_count = block.get_ticket_count();
  std::vector<std::uint64_t> counts(static_cast<std::size_t>(rank_count));
  unsigned total_ticket_count = 0;
  MPI_Gather(&count, 1, MPI_UINT64_T, counts.data(), 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
  MPI_Reduce(&local_ticket_count, &total_ticket_count, 1, MPI_UNSIGNED, MPI_SUM, 0, MPI_COMM_WORLD);
  if (rank != 0) return;
  for (std::size_t index = 0; index < std::min(servers.size(), counts.size()); ++index) {
    sample::print_line(stdout, "{} counted {}", servers[index].to_string(), counts[index]);
  }
  sample::print_line(stdout, "{} tickets obtained", total_ticket_count);
}

void run_job(int argc, char** argv, const settings& options) {
  // The library that initializes first determines libfabric's settings. docs/mpi.md compares the two orders.
  if (options.mpi_first) MPI_Init(&argc, &argv);
  asio::io_context context(1);
  const weft::fabric fabric(context.get_executor(), options.fabric);
  if (!options.mpi_first) MPI_Init(&argc, &argv);
  run_rank(context, fabric, options);
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::command_line command_line(
      "weft-mpi-client",
      "Under mpirun: each rank stores a block in a weft-data-server, verifies it and increments a counter.");
  sample::command servers = command_line.add_group("Servers");
  servers.add_option("SERVER", &options.servers, "HOST:PORT, or fi_ns://NAME on this host");
  servers
      .add_option("--contact-file", &options.contact_files,
                  "Contact file with server addresses, awaited if missing; may be repeated")
      .take_one_argument();
  servers.require_option();
  command_line.add_option("--provider", &options.fabric.provider,
                          "The libfabric provider (default: the best available)");
  command_line.add_option("-d,--device", &options.fabric.interfaces, "The NIC port to use (default: any but loopback)")
      .take_one_argument();
  command_line.add_option("--rounds", &options.round_count, "Number of rounds").check_positive().show_default();
  command_line.add_option("--words", &options.word_count, "Number of 8-byte words in each rank's block")
      .parse_as_size(1, 1 << 30)
      .show_default();
  command_line
      .add_option("--timeout", &options.timeout, "Timeout in seconds for each round, including the wait for a server")
      .check_range(1, 1'000'000)
      .show_default();
  command_line.add_flag("--step", &options.step, "Wait for Enter between rounds, so that a server can be restarted");
  command_line.add_flag("--mpi-first", &options.mpi_first, "Call MPI_Init before creating the fabric instead of after");
  sample::add_tls_options(command_line, options.fabric.tls);
  command_line.add_version_flag();

  // A failed rank exits, and mpirun terminates the others. With MPI_Abort, mpirun could drop its last output line.
  return command_line.parse_and_run(argc, argv, [&] {
    run_job(argc, argv, options);
    MPI_Finalize();
    return 0;
  });
}
