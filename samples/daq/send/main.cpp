// Data acquisition front ends: many senders, each with a channel, that send fragments to weft-daq-collect.

#include <weft/weft.hpp>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/steady_timer.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/output.hpp"
#include "common/program.hpp"
#include "daq/fragment.hpp"

namespace asio = boost::asio;

namespace {

struct settings {
  std::vector<std::string> addresses;
  unsigned sender_count = 200;
  std::uint64_t fragment_count = std::numeric_limits<std::uint64_t>::max();
  std::size_t min_size = 200;
  std::size_t max_size = daq::max_fragment_size;
};

/// Simulates the hardware. Payloads are slices of one registered buffer of random data, so large sends are zero-copy.
class detector {
 public:
  detector(const weft::fabric& fabric, const settings& options)
      : random_data_(options.max_size / sizeof(std::uint64_t) + 1),
        region_(fabric, asio::buffer(random_data_), weft::remote_access::read),
        log_size_(std::log(options.min_size), std::log(options.max_size)) {
    std::ranges::generate(random_data_, std::ref(random_));
  }

  /// Payload sizes are log-uniformly distributed.
  std::span<const std::byte> next_payload() {
    const auto size = static_cast<std::size_t>(std::llround(std::exp(log_size_(random_)))) - sizeof(daq::header);
    const auto bytes = std::as_bytes(std::span(random_data_));
    return bytes.subspan(random_() % (bytes.size() - size), size);
  }

 private:
  std::vector<std::uint64_t> random_data_;
  weft::memory_region region_;
  std::mt19937_64 random_{std::random_device()()};
  std::uniform_real_distribution<double> log_size_;
};

asio::awaitable<daq::totals> send_fragments(weft::channel& collector, detector& source, std::uint64_t fragment_count) {
  daq::totals sent;
  const auto [ec, first_message] = co_await collector.async_receive(asio::as_tuple(asio::deferred));
  if (ec == asio::error::eof) co_return sent;  // The collector stopped before it started this sender.
  if (ec) throw boost::system::system_error(ec);
  if (first_message.text() != daq::start_message) {
    throw std::runtime_error("the peer is not weft-daq-collect: its first message is not \"start\"");
  }

  const auto stopped = std::make_shared<bool>();
  collector.async_receive([stopped](weft::error_code, weft::message) { *stopped = true; });
  while (!*stopped && sent.fragment_count < fragment_count) {
    const auto payload = source.next_payload();
    const daq::header header{sent.fragment_count, daq::compute_checksum(payload)};
    const std::array parts{asio::const_buffer(&header, sizeof header),
                           asio::const_buffer(payload.data(), payload.size())};
    const std::size_t size = co_await collector.async_send(parts);
    sent += {1, size, header.checksum};
  }
  co_await collector.async_shutdown();
  co_return sent;
}

asio::awaitable<daq::totals> run_sender(weft::fabric fabric, weft::address server, std::shared_ptr<detector> source,
                                        std::uint64_t fragment_count) {
  weft::channel collector(fabric);
  try {
    co_await collector.async_connect(server);
    co_return co_await send_fragments(collector, *source, fragment_count);
  } catch (const std::exception& failure) {
    const std::string cause = collector.error_text();
    throw std::runtime_error(sample::format_text("cannot send to {}: {}", server.to_string(),
                                                 cause.empty() ? sample::get_error_message(failure) : cause));
  }
}

asio::awaitable<void> run_senders(weft::fabric fabric, settings options) {
  if (options.min_size > options.max_size) {
    throw std::runtime_error(
        sample::format_text("--smallest {} exceeds --largest {}", options.min_size, options.max_size));
  }
  const auto source = std::make_shared<detector>(fabric, options);
  asio::steady_timer completion_timer(fabric.get_executor(), asio::steady_timer::time_point::max());
  unsigned running_count = options.sender_count;
  daq::totals sent;
  for (unsigned i = 0; i < options.sender_count; ++i) {
    const auto server = weft::address::parse(options.addresses[i % options.addresses.size()]);
    asio::co_spawn(fabric.get_executor(), run_sender(fabric, server, source, options.fragment_count),
                   [&](std::exception_ptr failure, daq::totals sender_totals) {
                     if (failure) std::rethrow_exception(failure);
                     sent += sender_totals;
                     if (--running_count == 0) completion_timer.cancel();
                   });
  }
  co_await completion_timer.async_wait(asio::as_tuple(asio::deferred));
  sample::print_line(stdout, "sent {}", sent.to_string());
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::program program(sample::program::kind::client, "weft-daq-send",
                          "Runs many senders that push fragments to weft-daq-collect, until it ends the run.");
  sample::command& command_line = program.get_command_line();
  command_line
      .add_option("ADDRESS", &options.addresses,
                  "HOST:PORT of each of the collector's ports; senders are assigned round-robin")
      .require();
  command_line.add_option("--senders", &options.sender_count, "Number of senders").check_range(1, 4096).show_default();
  command_line.add_option("--fragments", &options.fragment_count, "Number of fragments after which each sender stops");
  command_line.add_option("--smallest", &options.min_size, "Minimum fragment size in bytes")
      .parse_as_size(sizeof(daq::header), daq::max_fragment_size)
      .show_default();
  command_line.add_option("--largest", &options.max_size, "Maximum fragment size in bytes")
      .parse_as_size(sizeof(daq::header), daq::max_fragment_size)
      .show_default();
  return program.run(argc, argv, [&](weft::fabric fabric) { return run_senders(std::move(fabric), options); });
}
