#include "port_tests.hpp"

#include <weft/weft.hpp>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>

#include <algorithm>
#include <chrono>
#include <exception>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "common/output.hpp"

namespace asio = boost::asio;

namespace doctor {
namespace {

// Above the inline size, so that memory registration is tested too.
constexpr std::size_t word_count = 32 * 1024;
constexpr std::chrono::seconds echo_timeout{10};

asio::awaitable<void> echo_once(weft::msg_listener listener) {
  weft::msg_endpoint peer = co_await listener.async_accept();
  std::vector<unsigned> data(word_count);
  const std::size_t size = co_await peer.async_receive(asio::buffer(data));
  co_await peer.async_send(asio::buffer(data, size));
  co_await peer.async_receive(asio::buffer(data));  // Keeps the connection until the client has its echo.
}

asio::awaitable<void> send_and_verify_echo(weft::fabric fabric, weft::address server) {
  weft::msg_endpoint connection(fabric);
  std::vector<unsigned> sent(word_count);
  std::vector<unsigned> echo(word_count);
  std::iota(sent.begin(), sent.end(), 1U);
  try {
    co_await connection.async_connect(server);
    co_await connection.async_send(asio::buffer(sent));
    co_await connection.async_receive(asio::buffer(echo));
  } catch (const boost::system::system_error& failure) {
    throw std::runtime_error(connection.error_text().empty() ? failure.code().message() : connection.error_text());
  }
  if (echo != sent) throw std::runtime_error("the echoed message differs from the sent message");
}

std::string test_address(const std::string& provider, const std::string& address) try {
  asio::io_context context(1);
  const weft::fabric_options options{.provider = provider, .interfaces = {address}};
  const weft::fabric fabric(context.get_executor(), options);
  weft::msg_listener listener(fabric, weft::address(address, 0));
  const weft::address server(address, listener.local_address().port());

  // A server error also fails the client, but only the server's exception has the cause.
  std::exception_ptr server_failure;
  bool passed = false;
  asio::co_spawn(context, echo_once(std::move(listener)), [&](std::exception_ptr error) { server_failure = error; });
  asio::co_spawn(context, send_and_verify_echo(fabric, server), [&](std::exception_ptr error) {
    if (error) std::rethrow_exception(error);
    passed = true;
    context.stop();
  });
  context.run_for(echo_timeout);
  if (passed) return {};
  if (server_failure) std::rethrow_exception(server_failure);
  return "no echo within " + std::to_string(echo_timeout.count()) + " s; check the firewall";
} catch (const std::exception& failure) {
  return sample::get_error_message(failure);
}

bool is_selected(const weft::nic_port& port, std::string filter) {
  std::erase(filter, ' ');
  const auto is_listed = [&](const std::string& name) {
    return !name.empty() && (',' + filter + ',').contains(',' + name + ',');
  };
  return filter.empty() || is_listed(port.interface) || is_listed(port.device) ||
         std::ranges::any_of(port.addresses, is_listed);
}

}  // namespace

std::vector<port_test> test_ports(const weft::survey& machine, const std::string& filter) {
  std::vector<port_test> tests;
  for (const auto& provider : machine.usable) {
    if (!provider.connected) continue;
    for (const auto& port : machine.ports) {
      if (!port.is_up() || port.addresses.empty() || !is_selected(port, filter)) continue;
      const auto domain = std::ranges::find_if(
          provider.domains, [&](const std::string& name) { return name == port.device || name == port.interface; });
      if (domain == provider.domains.end()) continue;
      const std::string& address = port.addresses.front();
      tests.push_back({provider.provider, *domain, address, test_address(provider.provider, address)});
    }
  }
  return tests;
}

}  // namespace doctor
