// A fabric on the provider under test, and connections on it.

#pragma once

#include <weft/weft.hpp>

#include <string>
#include <string_view>
#include <utility>

#include "support/loop.hpp"
#include "support/provider.hpp"
#include "support/unused_port.hpp"

namespace weft::test {

fabric_options make_test_options();

/// Pseudo-random bytes, so that a comparison detects shifted or swapped data, and data from another `seed`.
std::string make_pattern(std::size_t size, std::uint32_t seed = 0);

/// Like `make_pattern`, but fast for megabytes under emulation. The period is prime, so no chunk size hides a shift.
std::string make_long_pattern(std::size_t size);

std::string to_text(asio::const_buffer bytes);

template <class Object>
struct connected_pair {
  Object client;
  Object server;
};

/// An event loop with a fabric: the base of tests and child processes.
///
/// The member templates are instantiated in fabric/fixture.cpp, for `msg_endpoint`, `channel` and `stream`.
class fabric_loop : public loop {
 public:
  explicit fabric_loop(fabric_options options = make_test_options());
  fabric_loop(const fabric_loop&) = delete;
  fabric_loop& operator=(const fabric_loop&) = delete;
  ~fabric_loop();

  /// `get_server_host()` with port 0.
  static address get_ephemeral_address();

  /// `get_server_host()` with a reserved port, for a test that reuses the port after closing it.
  static address reserve_address();

  /// Connects `client` to `listener`, which must be bound to one address, and returns the accepted object.
  template <class Listener, class Object>
  Object connect(Object& client, Listener& listener);

  /// Example: `make_pair<msg_listener, msg_endpoint>()`. The listener is closed on return.
  template <class Listener, class Object>
  connected_pair<Object> make_pair();

  connected_pair<msg_endpoint> make_msg_pair();

  /// Sends `message` from `sender` to `receiver`, and returns the received bytes. Not for `stream`.
  template <class Object>
  std::string send_and_receive(Object& sender, Object& receiver, std::string_view message);

  weft::fabric fabric;
};

class FabricTest : public testing::Test, public fabric_loop {
 protected:
  using fabric_loop::fabric_loop;
};

}  // namespace weft::test

// It instantiates the reactor's Asio operations, which are slow to compile.
extern template std::shared_ptr<weft::detail::fabric_core> weft::detail::fabric_service::make_fabric<>(
    const boost::asio::any_io_executor&, weft::fabric_options);

#define SKIP_WITHOUT_ZERO_COPY() \
  if (::weft::test::is_zero_copy_disabled()) GTEST_SKIP() << "this transport copies large transfers"
