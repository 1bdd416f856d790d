// Fixtures and helpers for the tests of remote memory.

#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "base/mapped_pages.hpp"
#include "support/fixture.hpp"

namespace weft::test {

inline connected_pair<msg_endpoint> make_pair_on_route(fabric_loop& loop, const route& port_route) {
  msg_listener listener(loop.fabric, address(port_route.server, 0));
  msg_endpoint client(loop.fabric);
  client.bind(address(port_route.client, 0));
  msg_endpoint server = loop.connect(client, listener);
  return {std::move(client), std::move(server)};
}

/// Runs each test on a connection through each of the two ports.
class PortTest : public FabricTest, public testing::WithParamInterface<std::size_t> {
 protected:
  const route port_route = get_routes().at(GetParam());
  connected_pair<msg_endpoint> connection = make_pair_on_route(*this, port_route);
  msg_endpoint& client = connection.client;
  msg_endpoint& server = connection.server;
};

inline auto get_port_indices() { return testing::Values(std::size_t{0}, std::size_t{1}); }

/// Splits `memory` into buffers of `size` bytes, with an empty buffer after each.
inline std::vector<asio::mutable_buffer> split_into_segments(std::string& memory, std::size_t size) {
  std::vector<asio::mutable_buffer> segments;
  for (asio::mutable_buffer remaining = asio::buffer(memory); remaining.size() > 0; remaining += size) {
    segments.push_back(asio::buffer(remaining, size));
    segments.emplace_back();
  }
  return segments;
}

/// Copies `text` to read-only pages.
inline detail::mapped_pages make_read_only_copy(std::string_view text) {
  detail::mapped_pages copy(text.size());
  text.copy(reinterpret_cast<char*>(copy.get_bytes().data()), text.size());
  EXPECT_EQ(::mprotect(copy.get_bytes().data(), text.size(), PROT_READ), 0);
  return copy;
}

inline auto throws_setup_error(error_code code, const testing::Matcher<std::string>& text) {
  return testing::Throws<setup_error>(
      testing::AllOf(testing::Property(&setup_error::code, Is(code)), testing::Property(&setup_error::what, text)));
}

}  // namespace weft::test
