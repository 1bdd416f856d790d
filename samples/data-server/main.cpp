// Exposes memory to clients that are not known in advance, such as the ranks of an MPI job.

#include <weft/weft.hpp>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>

#include <chrono>
#include <cstddef>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "common/output.hpp"
#include "common/program.hpp"
#include "data-server/protocol.hpp"

namespace asio = boost::asio;
using namespace std::chrono_literals;

namespace {

struct settings {
  std::string address = "0.0.0.0:12349";
  std::size_t size = 4 << 20;
  std::string contact_file;
  bool show_ticket = false;
};

const char* get_event_name(weft::peer_change kind) {
  if (kind == weft::peer_event::joined) return "joined";
  return kind == weft::peer_event::restarted ? "restarted" : "left";
}

asio::awaitable<void> report_peers(weft::rdm_endpoint& endpoint) {
  for (;;) {
    const weft::peer_event event = co_await endpoint.async_next_event();
    sample::print_line(stdout, "{} {}", event.peer.address().to_string(), get_event_name(event.kind));
  }
}

asio::awaitable<void> serve_memory(weft::fabric fabric, settings options) {
  // Declared first, so that it outlives the endpoint through which peers write to it.
  std::vector<std::byte> memory(data_server::data_offset + options.size);
  weft::rdm_endpoint endpoint(fabric, weft::address::parse(options.address), {.max_message_size = 1 << 20});
  const weft::grant grant = endpoint.expose(asio::buffer(memory), weft::remote_access::read_write);
  const std::string ticket = grant.ticket().to_string();

  if (!options.contact_file.empty()) weft::write_contact_file(options.contact_file, {grant.ticket().owner()});
  sample::print_line(stdout, "serving {} bytes over {} on {}", options.size, endpoint.provider(),
                     endpoint.local_address().to_string());
  if (options.show_ticket) sample::print_line(stdout, "{}", ticket);
  asio::co_spawn(endpoint.get_executor(), report_peers(endpoint), asio::detached);

  std::unordered_set<weft::peer> pending_replies;
  for (;;) {
    // Unmatched messages occupy the receive window permanently, so match everything and discard non-requests.
    const auto [error, request, message] =
        co_await endpoint.async_receive_from(weft::match::any(), asio::as_tuple(asio::deferred));
    if (error && error != asio::error::message_size) throw boost::system::system_error(error);
    // A message that is too long stays queued until its sender is removed.
    if (error) endpoint.remove_peer(request.sender);
    if (error || !message.empty() || request.tag != data_server::ticket_request) continue;
    if (!pending_replies.insert(request.sender).second) continue;
    // Not awaited: a dead client would block the others.
    const auto on_reply_sent = [&, client = request.sender](weft::error_code, std::size_t) {
      pending_replies.erase(client);
    };
    endpoint.async_send_to(asio::buffer(ticket), request.sender, data_server::ticket_reply,
                           weft::with_timeout(10s, on_reply_sent));
  }
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::program program(sample::program::kind::server, "weft-data-server",
                          "Exposes memory for reading and writing, and sends its ticket to any client.");
  sample::command& command_line = program.get_command_line();
  command_line.add_option("ADDRESS", &options.address, "HOST:PORT, or fi_ns://NAME for clients on this host")
      .show_default();
  command_line.add_option("--size", &options.size, "Size of the exposed memory in bytes")
      .parse_as_size(1, std::size_t{1} << 40)
      .show_default();
  command_line.add_option("--contact-file", &options.contact_file, "Write the server's address to this file");
  command_line.add_flag("--show-ticket", &options.show_ticket, "Print the ticket");
  program.get_fabric_options().log = sample::log_to_stderr;
  return program.run(argc, argv, [&](weft::fabric fabric) { return serve_memory(std::move(fabric), options); });
}
