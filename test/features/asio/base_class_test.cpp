// The public base classes: basic_connection, basic_channel and basic_listener.

#include <string>
#include <type_traits>

#include "support/fixture.hpp"

namespace weft::test {
namespace {

template <class T>
constexpr bool is_move_only =
    std::is_nothrow_move_constructible_v<T> && std::is_nothrow_move_assignable_v<T> && !std::is_copy_constructible_v<T>;

static_assert(is_move_only<channel> && is_move_only<stream> && is_move_only<msg_endpoint>);
static_assert(is_move_only<channel_listener> && is_move_only<stream_listener> && is_move_only<msg_listener>);

// Assignment through the base class would put a byte stream's connection into a channel.
static_assert(!std::is_move_assignable_v<basic_channel> && !std::is_destructible_v<basic_channel>);
static_assert(!std::is_destructible_v<basic_listener<channel>>);

class BaseClass : public FabricTest {
 protected:
  void expect_put_succeeds(basic_channel& initiator, basic_channel& target) {
    const std::string expected = make_pattern(100);
    std::string memory(expected.size(), '\0');
    const grant exposed = target.expose(asio::buffer(memory), remote_access::write);
    EXPECT_EQ(wait_for_result(initiator.async_put(asio::buffer(expected), exposed.ticket(), 0, as_pending)),
              expected.size());
    EXPECT_EQ(memory, expected);
  }
};

TEST_F(BaseClass, BasicChannelReferenceAcceptsChannelAndStream) {
  auto channels = make_pair<channel_listener, channel>();
  expect_put_succeeds(channels.client, channels.server);
  auto streams = make_pair<stream_listener, stream>();
  expect_put_succeeds(streams.client, streams.server);
}

}  // namespace
}  // namespace weft::test
