#include "peer_check.hpp"

#include <weft/printable.hpp>
#include <weft/weft.hpp>

#include <rdma/fabric.h>
#include <sys/utsname.h>
#include <boost/asio/as_tuple.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/signal_set.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <numeric>
#include <span>
#include <stdexcept>
#include <vector>

#include "common/output.hpp"

namespace doctor {
namespace {

namespace asio = boost::asio;
using namespace std::chrono_literals;
using word_buffer = std::vector<std::uint64_t>;

// The server sends this, a description of its host and a ticket, and then echoes messages.
constexpr std::string_view protocol_name = "weft-doctor 1";
constexpr std::size_t max_transfer_size = std::size_t{4} << 20U;
constexpr weft::channel_options check_limits{.max_message_size = max_transfer_size};
constexpr unsigned max_clients = 8;
constexpr std::size_t max_log_lines = 20;

auto make_timeout_token() { return weft::with_timeout(20s); }

std::string describe_host(const weft::channel& channel) {
  utsname system{};
  ::uname(&system);
  return sample::format_text("weft {}, libfabric {}.{}, Linux {} on {}, provider {}, NIC {}, address {}",
                             WEFT_SAMPLE_VERSION, FI_MAJOR(fi_version()), FI_MINOR(fi_version()), system.release,
                             system.machine, channel.provider(), channel.domain(), channel.local_address().host());
}

asio::awaitable<void> serve_client(weft::channel peer) {
  sample::print_line(stdout, "checked by {} on provider {}", peer.remote_address().to_string(), peer.provider());
  word_buffer memory(max_transfer_size / sizeof(std::uint64_t));
  const weft::grant grant = peer.expose(asio::buffer(memory), weft::remote_access::read_write);
  const std::array<std::string, 3> texts{std::string(protocol_name), describe_host(peer), grant.ticket().to_string()};
  for (const std::string& text : texts) co_await peer.async_send(asio::buffer(text));
  for (;;) {
    const weft::message request = co_await peer.async_receive(weft::with_timeout(60s));
    co_await peer.async_send(request.buffer(), make_timeout_token());
  }
}

asio::awaitable<void> accept_checks(weft::channel_listener& listener, unsigned& client_count) {
  for (;;) {
    weft::channel peer = co_await listener.async_accept();
    if (client_count == max_clients) continue;
    ++client_count;
    asio::co_spawn(listener.get_executor(), serve_client(std::move(peer)),
                   [&](const std::exception_ptr&) { --client_count; });
  }
}

void require(bool condition, const char* error_message) {
  if (!condition) throw std::runtime_error(error_message);
}

class checker {
 public:
  checker(const weft::fabric& fabric, weft::address server, peer_check& result)
      : channel_(fabric, check_limits), server_(std::move(server)), result_(result) {}

  /// Stops at the first failed step, since later steps would report the same error.
  asio::awaitable<void> run() {
    using step = asio::awaitable<void> (checker::*)();
    static constexpr std::array<std::pair<const char*, step>, 5> steps{
        {{"connect", &checker::connect},
         {"messages", &checker::check_messages},
         {"remote access", &checker::check_remote_access},
         {"cancellation", &checker::check_cancellation},
         {"reconnect", &checker::check_reconnect}}};
    for (const auto& [name, run_step] : steps) {
      std::string error;
      try {
        co_await (this->*run_step)();
      } catch (const boost::system::system_error& failure) {
        error = channel_.error_text().empty() ? failure.code().message() : channel_.error_text();
      } catch (const std::exception& failure) {
        error = sample::get_error_message(failure);
      }
      result_.steps.push_back({name, error});
      if (!error.empty()) break;
    }
    channel_.close();
  }

 private:
  asio::awaitable<std::string> receive_text() {
    const weft::message message = co_await channel_.async_receive(make_timeout_token());
    co_return std::string(message.text().substr(0, 1024));
  }

  word_buffer make_unique_pattern(std::size_t bytes) {
    word_buffer pattern(bytes / sizeof(std::uint64_t));
    std::iota(pattern.begin(), pattern.end(), ++round_ << 32U);
    return pattern;
  }

  asio::awaitable<void> connect() {
    co_await channel_.async_connect(server_, make_timeout_token());
    result_.local_description = describe_host(channel_);
    const std::string first_message = co_await receive_text();
    require(first_message == protocol_name, "the peer is not weft-doctor --serve");
    const std::string remote_description = co_await receive_text();
    result_.remote_description = weft::printable(remote_description);
    if (const std::string identity = channel_.get_peer_identity(); !identity.empty())
      result_.remote_description += ", identity " + weft::printable(identity);
    const std::string ticket = co_await receive_text();
    memory_ = weft::ticket::parse(ticket);
  }

  asio::awaitable<void> check_echo(std::size_t bytes) {
    const word_buffer sent = make_unique_pattern(bytes);
    word_buffer received(sent.size());
    co_await channel_.async_send(asio::buffer(sent), make_timeout_token());
    const std::size_t size = co_await channel_.async_receive(asio::buffer(received), make_timeout_token());
    require(size == bytes && received == sent, "the echoed message differs from the sent message");
  }

  asio::awaitable<void> check_messages() {
    for (std::size_t bytes = sizeof(std::uint64_t); bytes <= max_transfer_size; bytes *= 2) co_await check_echo(bytes);
  }

  asio::awaitable<void> check_remote_access() {
    word_buffer written = make_unique_pattern(max_transfer_size);
    word_buffer read_back(written.size());
    const weft::traffic_stats before = channel_.stats();
    co_await channel_.async_put(asio::buffer(written), memory_, 0, make_timeout_token());
    constexpr std::size_t half = max_transfer_size / 2;
    const std::array<weft::extent, 2> swapped{{{0, half, half}, {half, 0, half}}};
    co_await channel_.async_get(asio::buffer(read_back), memory_, swapped, make_timeout_token());
    const std::uint64_t previous_value = co_await channel_.async_fetch_add(memory_, 0, 1, make_timeout_token());
    require(previous_value == written.front(), "fetch_add returned an unexpected previous value");
    std::ranges::rotate(written, written.begin() + std::ssize(written) / 2);
    require(read_back == written, "the data of a get differs from the preceding put");
    result_.zero_copy = channel_.stats().bytes_zero_copy - before.bytes_zero_copy >= 2 * max_transfer_size &&
                        channel_.stats().bytes_copied - before.bytes_copied < max_transfer_size;
  }

  asio::awaitable<void> check_cancellation() {
    const auto short_timeout = weft::with_timeout(100us, asio::as_tuple(asio::deferred));
    const auto [receive_error, message] = co_await channel_.async_receive(short_timeout);
    require(receive_error == asio::error::timed_out, "a receive was not cancelled");

    word_buffer read_back(max_transfer_size / sizeof(std::uint64_t));
    const auto [get_error, size] = co_await channel_.async_get(asio::buffer(read_back), memory_, 0, short_timeout);
    require(!get_error || get_error == asio::error::timed_out,
            "a cancelled get failed with an error other than timed_out");
    std::ranges::fill(read_back, 0);
    co_await check_echo(max_transfer_size);
    require(std::ranges::count(read_back, 0) == std::ssize(read_back), "a get wrote to its buffer after it completed");
  }

  asio::awaitable<void> check_reconnect() {
    channel_.close();
    co_await connect();
    co_await check_echo(max_transfer_size);
  }

  weft::channel channel_;
  weft::address server_;
  weft::ticket memory_;
  peer_check& result_;
  std::uint64_t round_ = 0;
};

void rethrow_if_failed(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

void serve_checks(weft::fabric_options options, const weft::address& address) {
  unsigned client_count = 0;
  asio::io_context context(1);
  asio::signal_set signals(context, SIGINT, SIGTERM);
  signals.async_wait([&](boost::system::error_code, int) { context.stop(); });
  options.log = sample::log_to_stderr;
  const weft::fabric fabric(context.get_executor(), options);
  weft::channel_listener listener(fabric, address, check_limits);
  sample::print_line(stdout, "waiting for weft-doctor --peer, on {}", listener.local_address().to_string());
  asio::co_spawn(context, accept_checks(listener, client_count), rethrow_if_failed);
  context.run();
}

peer_check check_peer(weft::fabric_options options, const weft::address& server) {
  peer_check result{.server = server.to_string()};
  options.log = [&](weft::log_level /*level*/, std::string_view line) {
    if (result.log.size() < max_log_lines) result.log.emplace_back(line);
  };
  asio::io_context context(1);
  try {
    checker client(weft::fabric(context.get_executor(), options), server, result);
    asio::co_spawn(context, client.run(), rethrow_if_failed);
    context.run();
  } catch (const weft::setup_error& failure) {
    result.steps.push_back({"set-up", sample::get_error_message(failure)});
  }
  return result;
}

}  // namespace doctor
