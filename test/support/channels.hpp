// Channels within this process, and a server in a process of its own.

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "support/child_process_entry.hpp"
#include "support/fixture.hpp"

namespace weft::test {

using asio::awaitable;

inline constexpr auto as_tuple_awaitable = asio::as_tuple(asio::use_awaitable);

/// Exceeds the default receive window, so the message waits for a receive and is transferred by RMA.
inline constexpr std::size_t large_message_size = (std::size_t{1} << 20U) + 3;

/// A `peer_timeout` that a responsive peer on a loaded machine still meets.
std::chrono::milliseconds get_short_timeout();

awaitable<void> echo_messages(channel& peer);

/// One session of `echo_server`: sends a ticket for `large_message_size` zero bytes, then echoes messages.
awaitable<void> run_echo_session(channel peer);

/// Spawns `run_echo_session` for each channel that `listener` accepts.
awaitable<void> accept_echo_sessions(channel_listener& listener);

/// Listens on host `args[0]` and prints its address. Its `peer_timeout` is disabled.
extern const child_process_entry echo_server;

class channel_loop : public fabric_loop {
 public:
  using fabric_loop::fabric_loop;

  /// Only the latest pair still has its listener.
  connected_pair<channel> make_channel_pair(const channel_options& options = {});

  void send(channel& sender, std::string_view bytes);
  std::string receive(channel& receiver);
  error_code get_send_error(channel& sender);
  error_code get_receive_error(channel& receiver);

  /// Connects `client` to an `echo_server`, and returns the server's ticket.
  ticket connect_to_echo_server(channel& client, const address& server);
  ticket connect_to_echo_server(channel& client, std::span<const address> server);

  /// Sends `bytes`, and returns whether the reply equals them.
  bool is_echoed(channel& client, std::string_view bytes);

  std::optional<channel_listener> latest_listener;
};

/// Collects the log lines of a fabric.
class log_capture {
 public:
  /// `make_test_options()` with `ports` as its interfaces, and a log that appends to `log_text`.
  [[nodiscard]] fabric_options make_options(std::vector<std::string> ports = {});

  [[nodiscard]] bool log_contains(std::string_view substring) const;

  std::string log_text;
};

}  // namespace weft::test
