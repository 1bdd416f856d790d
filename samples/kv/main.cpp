// A key-value service on weft::rpc: the server, and a client for the command line.

#include <chrono>
#include <ranges>
#include <stdexcept>
#include <utility>
#include <vector>

#include "common/program.hpp"
#include "kv/client.hpp"
#include "kv/server.hpp"

namespace {

namespace asio = boost::asio;
using action = asio::awaitable<void> (*)(weft::rpc::client&, const kv::command&);

struct client_settings {
  action run_action = nullptr;
  kv::command command;
  double wait_seconds = 10;
};

asio::awaitable<void> run_client(weft::fabric fabric, std::string address_list, client_settings settings) {
  std::vector<weft::address> addresses;
  for (const auto part : std::views::split(address_list, ','))
    addresses.push_back(weft::address::parse(std::string_view(part)));
  const auto timeout =
      std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(settings.wait_seconds));
  weft::rpc::client server(fabric, addresses, {.connect_timeout = timeout});
  try {
    co_await settings.run_action(server, settings.command);
  } catch (const boost::system::system_error& failure) {
    const std::string reason = failure.code().message();
    if (failure.code().category() == weft::rpc::failure_category()) throw std::runtime_error(reason);
    throw std::runtime_error(server.error_text().empty() ? address_list + ": " + reason : server.error_text());
  }
}

}  // namespace

int main(int argc, char** argv) {
  using sample::program;
  std::string address;
  kv::server_settings server;
  client_settings client;

  program application(program::kind::client, "weft-kv", "An in-memory key-value store, without authentication.");
  sample::command& command_line = application.get_command_line();
  command_line.require_subcommand();

  sample::command serve =
      command_line.add_subcommand("serve", "Run the server. On SIGTERM it completes the calls in progress");
  serve.add_option("ADDRESS", &address, "HOST:PORT; 0.0.0.0 listens on every NIC port, port 0 selects a free port")
      .require();
  serve.add_option("--metrics", &server.metrics_address, "HOST:PORT at which to serve /metrics over TCP");
  serve.add_option("--capacity", &server.capacity, "Maximum total size of all values, such as 512M (default: 4G)")
      .parse_as_size(0);
  serve.on_parsed([&] { application.set_kind(program::kind::draining_server); });

  const auto add_command = [&](const char* name, const char* description, action run_action) {
    sample::command subcommand = command_line.add_subcommand(name, description);
    subcommand
        .add_option("ADDRESS", &address,
                    "The server's HOST:PORT, or those of several replicas with commas between them")
        .require();
    subcommand.add_option("--wait", &client.wait_seconds, "Seconds to wait for the server to be reachable")
        .check_real_range(0.001, 1e6)
        .show_default();
    subcommand.on_parsed([&client, run_action] { client.run_action = run_action; });
    return subcommand;
  };
  sample::command set = add_command("set", "Set a key's value", kv::set_value);
  set.add_option("KEY", &client.command.key).require();
  const sample::option value = set.add_option("VALUE", &client.command.value);
  const sample::option file =
      set.add_option("--file", &client.command.file, "Read the value from this file, or from standard input if it is -")
          .exclude(value);
  set.on_arguments_parsed([value, file] {
    if (!value.is_present() && !file.is_present()) throw sample::usage_error("VALUE or --file is required");
  });
  sample::command get = add_command("get", "Print a key's value", kv::get_value);
  get.add_option("KEY", &client.command.key).require();
  get.add_option("--file", &client.command.file, "Write the value to this file instead of stdout");
  add_command("erase", "Remove a key", kv::erase_value).add_option("KEY", &client.command.key).require();
  add_command("watch", "Print each change of a key", kv::print_changes)
      .add_option("PREFIX", &client.command.key, "Watch only the keys with this prefix");

  return application.run(argc, argv, [&](weft::fabric fabric) {
    return client.run_action ? run_client(std::move(fabric), address, client)
                             : kv::serve(std::move(fabric), weft::address::parse(address), server);
  });
}
