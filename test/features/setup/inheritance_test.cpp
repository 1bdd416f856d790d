// The search for a provider's socket must never select another socket.

#include <fcntl.h>
#include <gtest/gtest.h>

#include <boost/asio.hpp>

#include "ofi/quirks/close_on_exec.hpp"

namespace weft::test {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using detail::ofi::set_close_on_exec;

/// Asio's sockets lack `FD_CLOEXEC`, as the provider's do.
class SocketSearch : public testing::Test {
 protected:
  struct connection {
    tcp::socket client;
    tcp::socket server;
  };

  connection connect() {
    tcp::socket client(context);
    client.connect(listener.local_endpoint());
    return {std::move(client), listener.accept()};
  }

  static void reset(connection& sockets) {
    sockets.client.set_option(tcp::socket::linger(true, 0));
    sockets.client.close();
    sockets.server.wait(tcp::socket::wait_read);
  }

  static detail::ofi::socket_address to_socket_address(const tcp::endpoint& endpoint) {
    return detail::ofi::socket_address::from_native(endpoint.data(), endpoint.size()).value();
  }

  static bool has_close_on_exec(auto& socket) { return (::fcntl(socket.native_handle(), F_GETFD) & FD_CLOEXEC) != 0; }

  asio::io_context context;
  tcp::acceptor listener{context, {asio::ip::address_v4::loopback(), 0}};
  const detail::ofi::socket_address local = to_socket_address(listener.local_endpoint());
};

TEST_F(SocketSearch, SkipsListenerAndResetConnection) {
  connection reset_connection = connect();
  connection other = connect();
  connection target = connect();
  reset(reset_connection);
  EXPECT_EQ(set_close_on_exec(local, to_socket_address(target.client.local_endpoint())), target.server.native_handle());
  EXPECT_TRUE(has_close_on_exec(target.server));
  EXPECT_FALSE(has_close_on_exec(reset_connection.server) || has_close_on_exec(other.server) ||
               has_close_on_exec(listener));
}

TEST_F(SocketSearch, FindsNothingForResetConnection) {
  connection unrelated_connection = connect();
  connection target = connect();
  const auto peer = to_socket_address(target.client.local_endpoint());
  reset(unrelated_connection);
  reset(target);
  EXPECT_EQ(set_close_on_exec(local, peer), -1);
  EXPECT_FALSE(has_close_on_exec(unrelated_connection.server) || has_close_on_exec(target.server) ||
               has_close_on_exec(listener));
}

TEST_F(SocketSearch, DoesNotMistakeConnectionForListener) {
  connection reset_connection = connect();
  reset(reset_connection);
  EXPECT_EQ(set_close_on_exec(local, std::nullopt), listener.native_handle());
  EXPECT_EQ(set_close_on_exec(local, std::nullopt), -1);
  EXPECT_FALSE(has_close_on_exec(reset_connection.server));
}

}  // namespace
}  // namespace weft::test
