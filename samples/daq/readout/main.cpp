// A detector's readout host: publishes the fragments of many links, each on its own topic, to weft-daq-consume.

#include <weft/pubsub.hpp>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <string>

#include "common/output.hpp"
#include "common/program.hpp"
#include "daq/fragment.hpp"

namespace asio = boost::asio;

namespace {

constexpr std::size_t block_count = 32;

struct settings {
  std::string address = "0.0.0.0:12348";
  std::size_t topic_count = 1000;
  std::size_t consumer_count = 1;
  std::uint64_t fragment_count = std::numeric_limits<std::uint64_t>::max();
  std::size_t max_size = std::size_t{1} << 20U;
};

/// Simulates the hardware, which writes into the blocks of the pool.
void fill_fragment(std::span<std::byte> fragment, std::uint64_t sequence, daq::totals& published) {
  const auto payload = fragment.subspan(sizeof(daq::header));
  std::ranges::fill(payload, static_cast<std::byte>(published.fragment_count));
  const daq::header header{sequence, daq::compute_checksum(payload)};
  std::memcpy(fragment.data(), &header, sizeof header);
  published += {1, fragment.size(), header.checksum};
}

asio::awaitable<void> run_readout(weft::fabric fabric, settings options) {
  // With this right, consumers on this host read the blocks in place, and a NIC needs no registration.
  weft::buffer_pool pool(fabric, block_count, options.max_size, weft::remote_access::read);
  weft::publisher readout(fabric, weft::address::parse(options.address));
  sample::print_line(stdout, "publishing on {}", readout.local_address().to_string());
  co_await readout.async_wait_for_subscribers(options.consumer_count);

  std::minstd_rand random(std::random_device{}());
  std::uniform_real_distribution log_size(std::log(sizeof(daq::header)), std::log(options.max_size));
  daq::totals published;
  for (std::uint64_t index = 0; index < options.fragment_count; ++index) {
    weft::lease block = co_await pool.async_acquire();
    const auto size = static_cast<std::size_t>(std::llround(std::exp(log_size(random))));
    fill_fragment({block.data(), size}, index / options.topic_count, published);
    co_await readout.async_publish(index % options.topic_count, std::move(block), size);
  }
  co_await readout.async_shutdown();
  const weft::publisher_stats stats = readout.stats();
  sample::print_line(stdout, "published {}; {} dropped, {} consumers lost", published.to_string(), stats.dropped_count,
                     stats.lost_subscriber_count);
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::program program(sample::program::kind::server, "weft-daq-readout",
                          "Publishes a detector's fragments on many topics, for weft-daq-consume.");
  sample::command& command_line = program.get_command_line();
  command_line.add_option("ADDRESS", &options.address, "HOST:PORT to listen on; 0.0.0.0 serves every NIC port")
      .show_default();
  command_line.add_option("--topics", &options.topic_count, "Number of topics")
      .check_range(1, 1'000'000)
      .show_default();
  command_line.add_option("--consumers", &options.consumer_count, "Number of consumers to wait for before the run")
      .check_range(0, 1024)
      .show_default();
  command_line.add_option("--fragments", &options.fragment_count, "Number of fragments after which the run ends");
  command_line.add_option("--largest", &options.max_size, "Maximum fragment size in bytes")
      .parse_as_size(sizeof(daq::header), daq::max_fragment_size)
      .show_default();
  return program.run(argc, argv, [&](weft::fabric fabric) { return run_readout(std::move(fabric), options); });
}
