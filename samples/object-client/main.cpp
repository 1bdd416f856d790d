// A client for weft-object-server: puts a file, gets one, or deletes an object, over the fabric.

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <string>
#include <system_error>
#include <utility>

#include "common/program.hpp"
#include "object-client/client.hpp"

namespace asio = boost::asio;

namespace {

struct settings {
  std::string server;
  std::string action;
  std::string name;
  std::string file;
  sample::objects::client::options client;
};

std::string read_file(const std::string& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  if (error) throw std::system_error(error, "cannot read " + path);
  std::string contents(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(contents.data(), std::ssize(contents))) {
    throw std::system_error(errno, std::generic_category(), "cannot read " + path);
  }
  return contents;
}

void write_file(const std::string& path, const std::string& contents) {
  if (!std::ofstream(path, std::ios::binary).write(contents.data(), std::ssize(contents)).flush()) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path);
  }
}

asio::awaitable<void> run_action(weft::fabric fabric, settings options) {
  if (options.file.empty() != (options.action == "delete")) {
    throw sample::usage_error("put and get take a FILE, and delete takes none");
  }
  // Read before connecting: the server times out a peer whose event loop is blocked.
  std::string upload = options.action == "put" ? read_file(options.file) : std::string();
  sample::objects::client server(fabric, options.client);
  co_await server.connect(weft::address::parse(options.server));
  if (options.action == "put") co_await server.put(options.name, std::move(upload));
  if (options.action == "get") write_file(options.file, co_await server.get(options.name));
  if (options.action == "delete") co_await server.erase(options.name);
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::program program(sample::program::kind::client, "weft-object-client",
                          "Puts, gets or deletes an object on weft-object-server, over the fabric.");
  sample::command& command_line = program.get_command_line();
  command_line.add_option("SERVER", &options.server, "HOST:PORT on the fabric").require();
  command_line.add_option("ACTION", &options.action).require().parse_as_keyword({"put", "get", "delete"});
  command_line.add_option("NAME", &options.name, "Object name").require();
  command_line.add_option("FILE", &options.file, "Input file for put, or output file for get");
  command_line
      .add_option("--rma-from", &options.client.rma_threshold, "Minimum object size in bytes for transfer by RMA")
      .parse_as_size(1)
      .show_default();
  command_line
      .add_option("--max-object-size", &options.client.max_object_size, "Maximum object size in bytes that get accepts")
      .parse_as_size(0)
      .show_default();
  command_line.add_option("--timeout", &options.client.timeout_seconds, "Timeout in seconds for each response")
      .check_range(1, 86400)
      .show_default();
  command_line.add_flag("-v,--verbose", &options.client.verbose, "Print each ticket on stderr");
  return program.run(argc, argv, [&](weft::fabric fabric) { return run_action(std::move(fabric), options); });
}
