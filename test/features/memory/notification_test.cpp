// Puts that carry a notification.

#include <array>
#include <vector>

#include "features/rdm_endpoint/rdm_fixture.hpp"
#include "support/channels.hpp"
#include "support/dual_link_network.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

using testing::HasSubstr;

constexpr std::size_t layer_count = 8;
constexpr std::size_t layer_size = 300'000;

std::string_view get_layer(std::string_view bytes, std::uint64_t index) {
  return bytes.substr(index * layer_size, layer_size);
}

/// Starts a put for each layer, the odd ones with extents. Checks each layer as soon as its notification arrives.
void expect_notified_layers(loop& events, auto& initiator, auto& owner, const auto&... destination) {
  const std::string data = make_long_pattern(layer_count * layer_size);
  std::string memory(data.size(), '.');
  grant exposed = owner.expose(asio::buffer(memory), remote_access::write);
  std::array<std::vector<extent>, layer_count> extents;
  std::vector<pending<error_code, std::size_t>> puts;
  for (std::uint64_t index = 0; index < layer_count; ++index) {
    const std::uint64_t start = index * layer_size;
    for (std::uint64_t offset = start + layer_size; offset > start; offset -= 10'000)
      extents[index].push_back({offset - 10'000, offset - 10'000, 10'000});
    const put_notification notification{index};
    puts.push_back(index % 2 == 0 ? initiator.async_put(asio::buffer(get_layer(data, index)), destination...,
                                                        exposed.ticket(), start, notification, as_pending)
                                  : initiator.async_put(asio::buffer(data), destination..., exposed.ticket(),
                                                        extents[index], notification, as_pending));
  }
  std::vector<std::uint64_t> values;
  for (std::size_t count = 0; count < layer_count; ++count) {
    values.push_back(events.wait_for_result(exposed.async_wait_notification(as_pending)));
    EXPECT_TRUE(get_layer(memory, values.back()) == get_layer(data, values.back())) << "layer " << values.back();
  }
  EXPECT_THAT(values, testing::UnorderedElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
  for (const auto& put : puts) EXPECT_EQ(events.wait_for_result(put), layer_size);

  const put_notification last{~std::uint64_t{0}};
  EXPECT_EQ(events.wait_for_result(initiator.async_put(asio::buffer(get_layer(data, 0).substr(0, 0)), destination...,
                                                       exposed.ticket(), 0, last, as_pending)),
            0U);
  EXPECT_EQ(events.wait_for_result(exposed.async_wait_notification(as_pending)), last.value);
}

class ChannelNotification : public testing::Test, public channel_loop {
 protected:
  auto start_put(const ticket& target, std::uint64_t value) {
    return pair.client.async_put(asio::buffer(&byte, 1), target, 0, put_notification{value}, as_pending);
  }
  std::uint64_t wait_notification(grant& source) { return wait_for_result(source.async_wait_notification(as_pending)); }

  /// Gives `exposed` its maximum of unread notifications, with values from 0.
  void fill_queue() {
    std::vector<pending<error_code, std::size_t>> puts;
    for (std::uint64_t value = 0; value < max_unread_notifications; ++value) {
      puts.push_back(
          pair.client.async_put(asio::buffer(&byte, 0), exposed.ticket(), 0, put_notification{value}, as_pending));
    }
    for (const auto& put : puts) wait_for_result(put);
  }

  /// Returns after every frame that has been sent has had its response.
  void exchange_messages() {
    send_and_receive(pair.client, pair.server, "request");
    send_and_receive(pair.server, pair.client, "response");
  }

  const char byte = 'x';
  std::string memory = "..";
  connected_pair<channel> pair = make_channel_pair();
  grant exposed = pair.server.expose(asio::buffer(memory.data(), 1), remote_access::write);
};

TEST_F(ChannelNotification, ArrivesAfterAllData) { expect_notified_layers(*this, pair.client, pair.server); }

TEST_F(ChannelNotification, ArrivesWithoutBulkRail) {
  const descriptor_exhaustion exhaustion{4};
  expect_notified_layers(*this, pair.client, pair.server);
}

TEST_F(ChannelNotification, ArrivesOnStream) {
  auto [client, server] = make_pair<stream_listener, stream>();
  expect_notified_layers(*this, server, client);
}

TEST_F(ChannelNotification, PutsWaitAtUnreadLimitAndDelayNothingElse) {
  fill_queue();
  const auto cancelled = start_put(exposed.ticket(), 0);
  const auto blocked = start_put(exposed.ticket(), max_unread_notifications);
  const auto fence = pair.client.async_fence(as_pending);
  grant other = pair.server.expose(asio::buffer(&memory[1], 1), remote_access::write);
  wait_for_result(start_put(other.ticket(), 5));
  EXPECT_EQ(wait_notification(other), 5U);
  exchange_messages();
  EXPECT_FALSE(cancelled.is_done() || blocked.is_done() || fence.is_done());

  cancelled.cancel(asio::cancellation_type::total);
  EXPECT_THAT(wait(cancelled), Is(asio::error::operation_aborted));
  EXPECT_EQ(wait_notification(exposed), 0U);
  wait_for_result(fence);
  EXPECT_EQ(wait_for_result(blocked), 1U);
  for (std::uint64_t value = 1; value <= max_unread_notifications; ++value)
    ASSERT_EQ(wait_notification(exposed), value);
}

TEST_F(ChannelNotification, UnreadLimitHoldsAcrossReconnects) {
  fill_queue();
  pair = make_channel_pair();
  const auto blocked = start_put(exposed.ticket(), 0);
  run_until([&] { return memory[0] == byte; });
  exchange_messages();
  exchange_messages();
  EXPECT_FALSE(blocked.is_done());
  wait_notification(exposed);
  wait_for_result(blocked);
}

TEST_F(ChannelNotification, WaitingPutFailsWhenGrantOrChannelEnds) {
  fill_queue();
  const ticket target = exposed.ticket();
  const auto orphaned = start_put(target, 0);
  run_until([&] { return memory[0] == byte; });
  exchange_messages();
  pair.server.close();
  EXPECT_THAT(wait(orphaned), Is(asio::error::broken_pipe));

  pair = make_channel_pair();
  memory[0] = '.';
  const auto denied = start_put(target, 0);
  run_until([&] { return memory[0] == byte; });
  exchange_messages();
  exposed = {};
  EXPECT_THAT(wait(denied), Is(asio::error::access_denied));
  EXPECT_THAT(pair.client.error_text(), HasSubstr("no such grant"));
  EXPECT_THAT(wait(start_put(target, 0)), Is(asio::error::access_denied));
}

TEST_F(ChannelNotification, SurvivesCloseOfInitiator) {
  wait_for_result(start_put(exposed.ticket(), 7));
  pair.client.close();
  EXPECT_THAT(get_receive_error(pair.server), Is(asio::error::eof));
  EXPECT_EQ(wait_notification(exposed), 7U);
}

TEST_F(ChannelNotification, CancelledWaitLosesNothing) {
  EXPECT_THAT(wait(exposed.async_wait_notification(with_timeout(1ms, as_pending))), Is(asio::error::timed_out));
  wait_for_result(start_put(exposed.ticket(), 7));
  exchange_messages();
  const auto cancelled = exposed.async_wait_notification(as_pending);
  const auto next = exposed.async_wait_notification(as_pending);
  cancelled.cancel();
  EXPECT_THAT(wait(cancelled), Is(asio::error::operation_aborted));
  EXPECT_EQ(wait_for_result(next), 7U);
  wait_for_result(start_put(exposed.ticket(), 8));
}

TEST_F(ChannelNotification, WaitsEndWithGrantAfterEarlierNotifications) {
  wait_for_result(start_put(exposed.ticket(), 7));
  exchange_messages();
  wait_for_result(exposed.async_revoke(as_pending));
  EXPECT_EQ(wait_notification(exposed), 7U);
  EXPECT_THAT(wait(exposed.async_wait_notification(as_pending)), Is(asio::error::operation_aborted));

  for (const bool is_dropped : {false, true}) {
    exposed = pair.server.expose(asio::buffer(memory), remote_access::write);
    const auto waiting = exposed.async_wait_notification(as_pending);
    is_dropped ? void(exposed = {}) : wait_for_result(exposed.async_revoke(as_pending));
    EXPECT_THAT(wait(waiting), Is(asio::error::operation_aborted));
  }
}

TEST_F(ChannelNotification, RejectedPutDoesNotNotify) {
  const ticket target = exposed.ticket();
  EXPECT_THAT(wait(start_put(target.slice(0, 0), 1)), Is(asio::error::access_denied));
  const auto raw = target.raw();
  EXPECT_THAT(wait(start_put(ticket::from_raw(raw.address, raw.key, raw.size), 2)),
              Is(asio::error::operation_not_supported));
  EXPECT_THAT(pair.client.error_text(), HasSubstr("from_raw cannot carry a notification"));
  EXPECT_EQ(memory, "..");
  run([](channel& client, ticket destination, char value) -> awaitable<void> {
    const std::array extents{extent{0, 0, 1}};
    co_await client.async_put(asio::buffer(&value, 1), destination, 0, put_notification{3});
    co_await client.async_put(asio::buffer(&value, 1), destination, extents, put_notification{4});
  }(pair.client, target, byte));
  EXPECT_EQ(wait_notification(exposed), 3U);
  EXPECT_EQ(wait_notification(exposed), 4U);
}

TEST(NotificationLifetime, PendingWaitIsDestroyedWithContext) {
  char byte = 0;
  grant exposed;
  auto events = std::make_unique<channel_loop>();
  auto pair = events->make_channel_pair();
  exposed = pair.server.expose(asio::buffer(&byte, 1), remote_access::write);
  const auto waiting = exposed.async_wait_notification(as_pending);
  events.reset();
  EXPECT_TRUE(waiting.is_abandoned());
}

TEST(NotificationOnRawType, IsRejected) {
  char byte = 0;
  fabric_loop events;
  auto [client, server] = events.make_msg_pair();
  const grant exposed = server.expose(asio::buffer(&byte, 1), remote_access::write);
  EXPECT_THAT(
      events.wait(client.async_put(asio::buffer(&byte, 1), exposed.ticket(), 0, put_notification{}, as_pending)),
      Is(asio::error::operation_not_supported));
  EXPECT_THAT(client.error_text(), HasSubstr("use a channel"));

  rdm_loop rdm_events(get_rdm_providers().front());
  rdm_endpoint plain = rdm_events.open(plain_options);
  EXPECT_THAT(rdm_events.wait(plain.async_put(asio::buffer(&byte, 1), plain.add_peer(plain.local_address()),
                                              exposed.ticket(), 0, put_notification{}, as_pending)),
              Is(asio::error::operation_not_supported));
  EXPECT_THAT(plain.error_text(), HasSubstr("needs rdm_options::introductions"));
}

class RdmNotification : public RdmFixture {};
INSTANTIATE_TEST_SUITE_P(On, RdmNotification, testing::ValuesIn(get_channel_providers()), get_provider_label);

TEST_P(RdmNotification, ArrivesAfterAllData) {
  rdm_endpoint initiator = open();
  rdm_endpoint owner = open();
  expect_notified_layers(*this, initiator, owner, initiator.add_peer(owner.local_address()));
}

/// Sends a ticket, and then the value of each notification after it has checked that layer.
const child_process_entry layer_checker("layer-checker", [](const child_process_entry::arguments& /*args*/) {
  channel_loop events;
  channel_listener listener(events.fabric, {"0.0.0.0", 0});
  child_process_entry::print_line(listener.local_address().to_string());
  channel peer = events.wait_for_result(listener.async_accept(as_pending));
  const std::string data = make_long_pattern(layer_count * layer_size);
  std::string memory(data.size(), '.');
  grant exposed = peer.expose(asio::buffer(memory), remote_access::write);
  events.send(peer, exposed.ticket().to_string());
  for (;;) {
    const std::uint64_t index = events.wait_for_result(exposed.async_wait_notification(as_pending));
    events.send(peer, get_layer(memory, index) == get_layer(data, index) ? std::to_string(index) : "incomplete");
  }
});

TEST(NotificationOverRails, ArrivesOnceAfterStripedDataAndFailover) {
  SKIP_WITHOUT_DUAL_LINK_NETWORK();
  dual_link_network network;
  process server = network.start_server(layer_checker.make_command());
  const std::uint16_t port = address::parse(server.read_line()).port();
  log_capture log;
  channel_loop events(log.make_options(dual_link_network::get_client_ports()));
  channel client(events.fabric);
  const ticket target =
      events.connect_to_echo_server(client, std::array{address(dual_link_network::get_server_host(0), port),
                                                       address(dual_link_network::get_server_host(1), port)});
  events.run_until([&] { return std::ranges::count(client.rails(), true, &rail_stats::up) == 2; });

  const std::string data = make_long_pattern(layer_count * layer_size);
  for (std::uint64_t index = 0; index < layer_count; ++index) {
    if (index == layer_count - 2) {
      for (const rail_stats& rail : client.rails()) EXPECT_GT(rail.traffic.bytes_put, 0U);
      events.run_blocking([&] { network.cut_link(0); });
    }
    events.wait_for_result(client.async_put(asio::buffer(get_layer(data, index)), target, index * layer_size,
                                            put_notification{index}, as_pending));
    EXPECT_EQ(events.receive(client), std::to_string(index));
  }
}

}  // namespace
}  // namespace weft::test
