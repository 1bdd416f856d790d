// Copies a file by remote memory access. The sender exposes one block, read-only, and the receiver gets it, so that
// no peer can write to the memory of either. The control messages are text, and strictly alternate:
//
//   sender                                  receiver
//   "weft-copy/1 SIZE"                 ->
//                                      <-   "ok"
//   a ticket for the block             ->                     } for each block
//                                      <-   a get, then "ok"  }
//   the SHA-256 of the file            ->
//                                      <-   "ok", once the file is on disk under its name
//
// A receiver that cannot store the file sends "error: REASON" instead of "ok".
// With several addresses the channel has a rail to each. Only the progress output depends on that.

#include <weft/weft.hpp>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/steady_timer.hpp>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/address.hpp"
#include "common/files.hpp"
#include "common/output.hpp"
#include "common/program.hpp"
#include "progress_tracker.hpp"

namespace asio = boost::asio;

namespace {

constexpr std::string_view protocol_prefix = "weft-copy/1 ";
constexpr std::string_view error_prefix = "error: ";
constexpr std::size_t block_size = 2 << 20;

// Either side may block on disk I/O, so peer_timeout is disabled and only --timeout applies.
constexpr weft::channel_options control_message_options{.peer_timeout = std::chrono::seconds(0),
                                                        .max_message_size = 512};

struct settings {
  std::string file;
  std::string address = "0.0.0.0:12346";
  std::vector<std::string> destinations;
  std::string source;
  std::optional<double> rate_limit;
  double timeout_seconds = 60;
  bool progress = false;

  /// The completion token for operations that wait for the peer.
  [[nodiscard]] auto make_timeout_token() const {
    return weft::with_timeout(
        std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(timeout_seconds)));
  }
};

asio::awaitable<void> send_text(weft::channel& peer, std::string_view text, const settings& options) {
  co_await peer.async_send(asio::buffer(text.data(), text.size()), options.make_timeout_token());
}

asio::awaitable<std::string> receive_text(weft::channel& peer, const settings& options) {
  const weft::message message = co_await peer.async_receive(options.make_timeout_token());
  co_return std::string(message.text());
}

asio::awaitable<void> send_and_expect_ok(weft::channel& receiver, std::string_view text, const settings& options) {
  try {
    co_await send_text(receiver, text, options);
  } catch (const boost::system::system_error& failure) {
    // A receiver that has disconnected may have sent an error message first.
    if (failure.code() == asio::error::timed_out) throw;
  }
  const std::string response = co_await receive_text(receiver, options);
  if (response.starts_with(error_prefix))
    throw std::runtime_error("receiver error: " + weft::printable(response.substr(error_prefix.size())));
  if (response != "ok")
    throw std::runtime_error("the peer is not weft-copy: unexpected message " + weft::printable(response));
}

asio::awaitable<void> send_error(weft::channel& sender, std::string reason) {
  // Truncate the front of `reason`, which holds a path of any length; the cause is at the end.
  const std::size_t max_reason_size = control_message_options.max_message_size - error_prefix.size();
  const std::string text =
      std::string(error_prefix) + reason.substr(reason.size() - std::min(reason.size(), max_reason_size));
  const auto short_timeout = weft::with_timeout(std::chrono::seconds(1), asio::as_tuple(asio::deferred));
  co_await sender.async_send(asio::buffer(text), short_timeout);
  co_await sender.async_shutdown(short_timeout);
}

std::uint64_t parse_file_size(std::string_view text) {
  std::uint64_t size = 0;
  if (text.starts_with(protocol_prefix)) {
    const auto [end, error] = std::from_chars(text.data() + protocol_prefix.size(), text.data() + text.size(), size);
    if (error == std::errc() && end == text.data() + text.size()) return size;
  }
  throw std::runtime_error("the peer is not weft-copy: unexpected message " + weft::printable(text));
}

asio::awaitable<void> send_blocks(weft::channel& receiver, sample::input_file& file, const settings& options) {
  std::vector<std::byte> block(block_size);
  weft::grant grant = receiver.expose(asio::buffer(block), weft::remote_access::read);
  asio::steady_timer rate_timer(receiver.get_executor());
  const std::string header = std::string(protocol_prefix) + std::to_string(file.size());
  co_await send_and_expect_ok(receiver, header, options);

  sample::progress_tracker progress(file.size(), options.progress);
  while (progress.get_remaining_bytes() > 0) {
    if (options.rate_limit) {
      rate_timer.expires_at(progress.get_deadline_at_rate(*options.rate_limit));
      co_await rate_timer.async_wait(asio::deferred);
    }
    const auto chunk = std::span(block).first(std::min<std::uint64_t>(progress.get_remaining_bytes(), block_size));
    file.read(chunk);
    progress.add_bytes(chunk);
    const std::string ticket = grant.ticket().slice(0, chunk.size()).to_string();
    co_await send_and_expect_ok(receiver, ticket, options);
  }
  co_await grant.async_revoke(options.make_timeout_token());
  const std::string checksum = progress.get_checksum();
  co_await send_and_expect_ok(receiver, checksum, options);
  progress.print_summary("sent");
}

asio::awaitable<void> receive_blocks(weft::channel& sender, sample::output_file& file, const settings& options) {
  std::vector<std::byte> block(block_size);
  const weft::memory_region region(sender.get_fabric(), asio::buffer(block));
  const std::uint64_t size = parse_file_size(co_await receive_text(sender, options));
  file.require_free_space(size);
  co_await send_text(sender, "ok", options);

  sample::progress_tracker progress(size, options.progress, [&sender] { return sender.rails(); });
  while (progress.get_remaining_bytes() > 0) {
    const weft::ticket ticket = weft::ticket::parse(co_await receive_text(sender, options));
    const auto chunk = std::span(block).first(std::min<std::uint64_t>(progress.get_remaining_bytes(), block_size));
    co_await sender.async_get(asio::buffer(chunk.data(), chunk.size()), ticket, 0, options.make_timeout_token());
    // Acknowledge first, so that the sender reads its next block while this one is written.
    co_await send_text(sender, "ok", options);
    file.write(chunk);
    progress.add_bytes(chunk);
  }
  const std::string checksum = co_await receive_text(sender, options);
  if (checksum != progress.get_checksum())
    throw std::runtime_error(sample::format_text("checksums differ: sender {}, receiver {}; the file was discarded",
                                                 weft::printable(checksum), progress.get_checksum()));
  file.commit();
  progress.print_summary("received");
  co_await send_text(sender, "ok", options);
}

std::string describe_error(const boost::system::system_error& failure, const weft::channel& peer,
                           const settings& options) {
  if (failure.code() == asio::error::timed_out) {
    return sample::format_text("no response within {} s; see --timeout", options.timeout_seconds);
  }
  if (dynamic_cast<const weft::setup_error*>(&failure) != nullptr) return failure.what();
  return peer.error_text().empty() ? failure.code().message() : peer.error_text();
}

asio::awaitable<void> send_file(weft::fabric fabric, settings options) {
  sample::input_file file(options.file);
  std::vector<weft::address> destinations;
  for (const std::string& text : options.destinations) destinations.push_back(weft::address::parse(text));
  weft::channel receiver(fabric, control_message_options);
  if (!options.source.empty()) receiver.bind(sample::parse_with_optional_port(options.source));
  try {
    co_await receiver.async_connect(destinations, options.make_timeout_token());
    co_await send_blocks(receiver, file, options);
  } catch (const boost::system::system_error& failure) {
    throw std::runtime_error(sample::format_text("the copy to {} failed: {}", destinations.front().to_string(),
                                                 describe_error(failure, receiver, options)));
  }
}

asio::awaitable<void> receive_file(weft::fabric fabric, settings options) {
  sample::output_file file(options.file);
  // The listener stays open so that the sender's rails can join and rejoin.
  weft::channel_listener listener(fabric, weft::address::parse(options.address), control_message_options);
  sample::print_line(stdout, "listening on {}", listener.local_address().to_string());
  weft::channel sender = co_await listener.async_accept();
  std::string error_message;
  try {
    co_return co_await receive_blocks(sender, file, options);
  } catch (const sample::file_error& failure) {
    error_message = failure.what();
  } catch (const boost::system::system_error& failure) {
    throw std::runtime_error(sample::format_text("the copy from {} failed: {}", sender.remote_address().to_string(),
                                                 describe_error(failure, sender, options)));
  }
  co_await send_error(sender, error_message);
  throw std::runtime_error(error_message);
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::program program(sample::program::kind::client, "weft-copy",
                          "Copies one file by remote memory access. Start the receiver first.");
  sample::command& command_line = program.get_command_line();
  command_line.require_subcommand();
  command_line.add_flag("--progress", &options.progress, "Show progress even if stderr is not a terminal");
  command_line.add_option("--timeout", &options.timeout_seconds, "Timeout in seconds for each response from the peer")
      .check_real_range(0.001, 86400.0)
      .show_default();

  sample::command receive =
      command_line.add_subcommand("receive", "Receive a file from the first sender that connects");
  receive.add_option("FILE", &options.file, "Output path; the file is created only when the copy is complete")
      .require();
  receive.add_option("ADDRESS", &options.address, "HOST:PORT to listen on").show_default();

  sample::command send = command_line.add_subcommand("send", "Send a file to a waiting receiver");
  send.add_option("FILE", &options.file, "The file to send").require();
  send.add_option("ADDRESS", &options.destinations, "The receiver's HOST:PORT, or one for each of its NIC ports")
      .require();
  send.add_option("--from", &options.source, "Local IP address to connect from; selects the NIC port");
  const sample::option_callback<double> set_rate_limit = [&](double rate) { options.rate_limit = rate; };
  send.add_option("--limit", set_rate_limit, "Maximum average send rate in MiB/s").check_real_range(0.001, 1e9);

  return program.run(
      argc, argv, [&](weft::fabric fabric) { return (send.is_present() ? send_file : receive_file)(fabric, options); });
}
