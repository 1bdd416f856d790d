// An HTTP object store in memory. One handler serves TCP and the fabric, from one io_context with several threads.

#include <weft/beast.hpp>
#include <weft/weft.hpp>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/strand.hpp>

#include <chrono>
#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/output.hpp"
#include "common/program.hpp"
#include "common/tcp.hpp"
#include "object-server/session.hpp"

namespace asio = boost::asio;
namespace objects = sample::objects;
using asio::ip::tcp;

namespace {

struct settings {
  std::string fabric_address = "127.0.0.1:8081";
  std::string tcp_address = "127.0.0.1:8080";
  std::vector<std::string> rma_hosts;
  objects::store::limits store_limits;
  unsigned timeout_seconds = 30;
};

// Each connection has its own strand. A failed session does not affect the others.
template <class Stream>
void start_session(Stream connection, const std::shared_ptr<objects::service>& service) {
  const auto strand = connection.get_executor();
  asio::co_spawn(strand, objects::session<Stream>::run(std::move(connection), service), asio::detached);
}

asio::awaitable<void> serve_tcp(tcp::acceptor acceptor, std::shared_ptr<objects::service> service) {
  for (;;) {
    const asio::any_io_executor strand = asio::make_strand(acceptor.get_executor());
    tcp::socket client = co_await sample::accept_on_tcp(acceptor, strand);
    start_session(boost::beast::tcp_stream(std::move(client)), service);
  }
}

asio::awaitable<void> serve(weft::fabric fabric, settings options) {
  const auto listener = std::make_shared<weft::stream_listener>(fabric, weft::address::parse(options.fabric_address));
  tcp::acceptor acceptor = sample::listen_on_tcp(fabric.get_executor(), weft::address::parse(options.tcp_address));
  const auto service =
      std::make_shared<objects::service>(options.store_limits, std::chrono::seconds(options.timeout_seconds));
  service->metrics = [fabric, listener] {
    return weft::prometheus_metrics{.fabrics = {{"", fabric.stats()}}, .listeners = {{"objects", listener->stats()}}};
  };

  if (!options.rma_hosts.empty()) {
    const weft::address any_port(listener->local_address().host(), 0);
    service->owners = std::make_unique<objects::ticket_owners>(fabric, any_port, options.rma_hosts);
  }
  sample::print_line(stdout, "listening on weft:{}", listener->local_address().to_string());
  sample::print_line(stdout, "listening on tcp:{}", weft::address(acceptor.local_endpoint()).to_string());

  asio::co_spawn(fabric.get_executor(), serve_tcp(std::move(acceptor), service), [](std::exception_ptr failure) {
    if (failure) std::rethrow_exception(std::move(failure));
  });
  for (;;) {
    const asio::any_io_executor strand = asio::make_strand(fabric.get_executor());
    weft::stream client = co_await listener->async_accept(strand);
    start_session(weft::beast_stream(std::move(client)), service);
  }
}

}  // namespace

int main(int argc, char** argv) {
  settings options;
  sample::program program(sample::program::kind::server, "weft-object-server",
                          "Keeps objects in memory and serves them over HTTP, on the fabric and on TCP. "
                          "It does not authenticate clients.");
  sample::command& command_line = program.get_command_line();
  command_line.add_option("ADDRESS", &options.fabric_address, "HOST:PORT on the fabric").show_default();
  command_line.add_option("--tcp", &options.tcp_address, "HOST:PORT on TCP").show_default();
  command_line
      .add_option("--allow-rma", &options.rma_hosts,
                  "IP address that may own the ticket of a TCP request, in an rdm_endpoint; may be repeated")
      .take_one_argument();
  command_line.add_option("--max-object-size", &options.store_limits.max_object_size, "Maximum object size in bytes")
      .parse_as_size(1, std::size_t{1} << 48U)
      .show_default();
  command_line
      .add_option("--capacity", &options.store_limits.capacity,
                  "Maximum total size of all objects and uploads in bytes")
      .parse_as_size(1, std::size_t{1} << 48U)
      .show_default();
  command_line.add_option("--timeout", &options.timeout_seconds, "Client timeout in seconds")
      .check_range(1, 86400)
      .show_default();
  program.add_threads_option(4);
  program.get_fabric_options().log = sample::log_to_stderr;
  return program.run(argc, argv, [&](weft::fabric fabric) { return serve(std::move(fabric), options); });
}
