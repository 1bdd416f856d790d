// A consumer of weft-daq-readout, which checks every fragment of its topics, or a monitor, which samples them.

#include <weft/pubsub.hpp>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/steady_timer.hpp>

#include <chrono>
#include <limits>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/output.hpp"
#include "common/program.hpp"
#include "daq/fragment.hpp"

namespace asio = boost::asio;

namespace {

struct settings {
  std::vector<std::string> addresses;
  std::uint64_t first_topic = 0;
  std::uint64_t last_topic = std::numeric_limits<std::uint64_t>::max();
  bool is_monitor = false;
};

daq::header verify_fragment(const weft::publication& fragment) {
  const std::span bytes(static_cast<const std::byte*>(fragment.payload.data()), fragment.payload.size());
  daq::header header;
  if (asio::buffer_copy(asio::buffer(&header, sizeof header), fragment.payload) < sizeof header ||
      header.checksum != daq::compute_checksum(bytes.subspan(sizeof header))) {
    throw std::runtime_error(
        sample::format_text("a fragment of {} bytes on topic {} is corrupt", bytes.size(), fragment.topic));
  }
  return header;
}

asio::awaitable<void> run_consumer(weft::fabric fabric, settings options) {
  std::vector<weft::address> ports;
  for (const std::string& text : options.addresses) ports.push_back(weft::address::parse(text));
  // A small window keeps a monitor's samples recent.
  const weft::subscriber_options monitor_options{weft::overflow_policy::drop_oldest, std::size_t{64} << 10U};
  weft::subscriber readout(fabric, ports, options.is_monitor ? monitor_options : weft::subscriber_options());
  if (const auto [ec] =
          co_await readout.async_subscribe(options.first_topic, options.last_topic, asio::as_tuple(asio::deferred));
      ec) {
    throw std::runtime_error("cannot subscribe: " + readout.error_text());
  }

  asio::steady_timer timer(fabric.get_executor());
  std::unordered_map<std::uint64_t, std::uint64_t> next_sequences;  // By topic.
  daq::totals received;
  for (;;) {
    const auto [ec, fragment] = co_await readout.async_receive(asio::as_tuple(asio::deferred));
    if (ec == asio::error::eof) break;
    if (ec) throw boost::system::system_error(ec);
    if (fragment.is_first_after_reconnect) sample::print_line(stderr, "reconnected after: {}", readout.error_text());
    if (fragment.is_first_after_reconnect || fragment.dropped_count > 0) next_sequences.clear();

    const daq::header header = verify_fragment(fragment);
    std::uint64_t& expected = next_sequences.try_emplace(fragment.topic, header.sequence).first->second;
    if (header.sequence != expected++) {
      throw std::runtime_error(sample::format_text("sequence {} on topic {} does not match expected {}",
                                                   header.sequence, fragment.topic, expected - 1));
    }
    received += {1, fragment.payload.size(), header.checksum};
    if (!options.is_monitor) continue;
    timer.expires_after(std::chrono::milliseconds(1));  // Simulates the update of a display.
    co_await timer.async_wait(asio::deferred);
  }
  sample::print_line(stdout, "received {}; {} dropped", received.to_string(), readout.stats().dropped_count);
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::program program(sample::program::kind::client, "weft-daq-consume",
                          "Receives and checks fragments from weft-daq-readout, until it ends the run.");
  sample::command& command_line = program.get_command_line();
  command_line.add_option("ADDRESS", &options.addresses, "HOST:PORT of each of the readout's ports").require();
  command_line.add_option("--first", &options.first_topic, "First topic").show_default();
  command_line.add_option("--last", &options.last_topic, "Last topic (default: all)");
  command_line.add_flag("--monitor", &options.is_monitor,
                        "Take at most 1,000 fragments a second, and let the readout drop the others");
  return program.run(argc, argv, [&](weft::fabric fabric) { return run_consumer(std::move(fabric), options); });
}
