#include "support/channels.hpp"

namespace weft::test {

std::chrono::milliseconds get_short_timeout() { return uses_verbs() ? 2s : 1s; }

awaitable<void> echo_messages(channel& peer) {
  for (;;) {
    const auto [ec, request] = co_await peer.async_receive(as_tuple_awaitable);
    if (ec) co_return;
    co_await peer.async_send(request.buffer(), as_tuple_awaitable);
  }
}

awaitable<void> run_echo_session(channel peer) {
  std::vector<char> memory(large_message_size);
  grant exported = peer.expose(asio::buffer(memory), remote_access::read_write);
  const std::string text = exported.ticket().to_string();
  co_await peer.async_send(asio::buffer(text));
  co_await echo_messages(peer);
  co_await exported.async_revoke();
}

awaitable<void> accept_echo_sessions(channel_listener& listener) {
  for (;;) {
    channel peer = co_await listener.async_accept();
    asio::co_spawn(listener.get_executor(), run_echo_session(std::move(peer)), asio::detached);
  }
}

const child_process_entry echo_server("channel-echo-server", [](const child_process_entry::arguments& args) {
  fabric_loop test_loop;
  channel_listener listener(test_loop.fabric, {args.at(0), 0}, {.peer_timeout = 0s});
  child_process_entry::print_line(listener.local_address().to_string());
  asio::co_spawn(test_loop.context, accept_echo_sessions(listener), asio::detached);
  test_loop.context.run();
});

connected_pair<channel> channel_loop::make_channel_pair(const channel_options& options) {
  channel client(fabric, options);
  channel server = connect(client, latest_listener.emplace(fabric, get_ephemeral_address(), options));
  return {std::move(client), std::move(server)};
}

void channel_loop::send(channel& sender, std::string_view bytes) {
  wait_for_result(sender.async_send(asio::buffer(bytes), as_pending));
}

std::string channel_loop::receive(channel& receiver) {
  return std::string(wait_for_result(receiver.async_receive(as_pending)).text());
}

error_code channel_loop::get_send_error(channel& sender) {
  return wait(sender.async_send(asio::buffer("x", 1), as_pending));
}

error_code channel_loop::get_receive_error(channel& receiver) { return wait(receiver.async_receive(as_pending)); }

ticket channel_loop::connect_to_echo_server(channel& client, const address& server) {
  wait_for_result(client.async_connect(server, as_pending));
  return ticket::parse(receive(client));
}

ticket channel_loop::connect_to_echo_server(channel& client, std::span<const address> server) {
  wait_for_result(client.async_connect(server, as_pending));
  return ticket::parse(receive(client));
}

bool channel_loop::is_echoed(channel& client, std::string_view bytes) {
  return send_and_receive(client, client, bytes) == bytes;
}

fabric_options log_capture::make_options(std::vector<std::string> ports) {
  fabric_options options = make_test_options();
  options.interfaces = std::move(ports);
  options.log = [this](log_level, std::string_view line) { log_text.append(line).append("\n"); };
  return options;
}

bool log_capture::log_contains(std::string_view substring) const { return log_text.contains(substring); }

}  // namespace weft::test
