// One channel over two links, which are cut and restored.

#include <sys/socket.h>

#include <array>

#include "support/channels.hpp"
#include "support/dual_link_network.hpp"

namespace weft::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

/// A client, and an `echo_server` on the other host.
class two_rail_setup : public dual_link_network, public log_capture, public channel_loop {
 public:
  explicit two_rail_setup(const channel_options& options = {},
                          const std::vector<std::string>& ports = get_client_ports())
      : channel_loop(make_options(ports)), client(fabric, options) {}

  [[nodiscard]] address get_server_address(std::size_t link_index) const {
    return {dual_link_network::get_server_host(link_index), port};
  }

  void connect_both_rails() {
    memory = connect_to_echo_server(client, std::array{get_server_address(0), get_server_address(1)});
    run_until([&] { return get_rail_stats(0).up && get_rail_stats(1).up; });
  }

  [[nodiscard]] rail_stats get_rail_stats(std::size_t link_index) const {
    for (const rail_stats& stats : client.rails()) {
      if (stats.remote_address == get_server_address(link_index).to_string()) return stats;
    }
    return {};
  }

  [[nodiscard]] std::string_view get_payload(std::size_t offset, std::size_t size) const {
    return std::string_view(payload_).substr(offset % max_offset, size);
  }

  void put(std::string_view bytes) { wait_for_result(client.async_put(asio::buffer(bytes), memory, 0, as_pending)); }

  std::string get(std::size_t size) {
    std::string bytes(size, '\0');
    wait_for_result(client.async_get(asio::buffer(bytes), memory, 0, as_pending));
    return bytes;
  }

  process server = start_server(echo_server.make_command({"0.0.0.0"}));
  std::uint16_t port = address::parse(server.read_line()).port();
  channel client;
  ticket memory;

 private:
  static constexpr std::size_t max_offset = 10'007;
  std::string payload_ = make_long_pattern(large_message_size + max_offset);
};

/// Runs concurrent messages, puts, gets and atomics until `finish()`, and verifies each result.
class traffic_generator {
 public:
  explicit traffic_generator(two_rail_setup& setup) : setup_(setup) {}

  /// Waits for 20 more echoes and 2 more rounds of remote access.
  void expect_progress() {
    const auto target_counts = std::pair(echoed_ + 20, rounds_ + 2);
    setup_.run_until(
        [&] { return (echoed_ >= target_counts.first && rounds_ >= target_counts.second) || has_ended(); });
    ASSERT_FALSE(has_ended()) << setup_.client.error_text() << '\n' << setup_.log_text;
  }

  void finish() {
    stopping_ = true;
    for (const auto& task : tasks_) {
      if (const std::exception_ptr exception = setup_.wait(task)) std::rethrow_exception(exception);
    }
    EXPECT_EQ(echoed_, sent_);
  }

 private:
  static constexpr std::size_t large_transfer_size = 300'000;

  [[nodiscard]] bool has_ended() const { return std::ranges::any_of(tasks_, &pending<std::exception_ptr>::is_done); }
  [[nodiscard]] std::string_view get_message(std::size_t number) const {
    return setup_.get_payload(number, number % 10 == 9 ? large_transfer_size : number * 997 % 20'000);
  }

  awaitable<void> send_messages() {
    for (; !stopping_; ++sent_) co_await setup_.client.async_send(asio::buffer(get_message(sent_)));
    // Waits for the accesses first, since the server revokes their ticket on shutdown.
    while (!tasks_.back().is_done()) co_await asio::post(setup_.context, asio::use_awaitable);
    co_await setup_.client.async_shutdown();
  }

  awaitable<void> receive_messages() {
    for (;; ++echoed_) {
      const auto [ec, echo] = co_await setup_.client.async_receive(as_tuple_awaitable);
      if (ec == asio::error::eof) co_return;
      if (ec) throw boost::system::system_error(ec);
      if (echo.text() != get_message(echoed_))
        throw std::runtime_error("the echo differs from message " + std::to_string(echoed_));
    }
  }

  awaitable<void> access_memory() {
    std::string read_data(large_transfer_size, '\0');
    for (; !stopping_; ++rounds_) {
      const std::string_view bytes = setup_.get_payload(rounds_, large_transfer_size);
      // Concurrent with the put, so that an atomic is in flight whenever the link is cut.
      const auto added = setup_.client.async_fetch_add(setup_.memory, 0, 1, as_pending);
      co_await setup_.client.async_put(asio::buffer(bytes), setup_.memory, 8);
      co_await setup_.client.async_get(asio::buffer(read_data), setup_.memory, 8);
      const std::uint64_t count = co_await setup_.client.async_fetch_add(setup_.memory, 0, 1);
      EXPECT_TRUE(read_data == bytes) << "round " << rounds_;
      EXPECT_EQ(added.value(), 2 * rounds_);
      EXPECT_EQ(count, 2 * rounds_ + 1);
    }
  }

  two_rail_setup& setup_;
  std::size_t sent_ = 0;
  std::size_t echoed_ = 0;
  std::size_t rounds_ = 0;
  bool stopping_ = false;
  std::array<pending<std::exception_ptr>, 3> tasks_{asio::co_spawn(setup_.context, send_messages(), as_pending),
                                                    asio::co_spawn(setup_.context, receive_messages(), as_pending),
                                                    asio::co_spawn(setup_.context, access_memory(), as_pending)};
};

/// Shuts down the TCP socket of this process that is bound to `local`, like a reset from the network.
void break_socket(const address& local) {
  for (int fd = 0; fd < 1024; ++fd) {
    asio::ip::tcp::endpoint name;
    auto size = static_cast<socklen_t>(name.capacity());
    if (::getsockname(fd, name.data(), &size) != 0 || name.data()->sa_family != AF_INET) continue;
    if (address(name) == local) return void(::shutdown(fd, SHUT_RDWR));
  }
  FAIL() << "no socket is bound to " << local.to_string();
}

class ChannelRails : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_DUAL_LINK_NETWORK(); }
};

TEST_F(ChannelRails, MessagesPutsAndGetsAreStripedWithOneTicket) {
  two_rail_setup setup;
  setup.connect_both_rails();
  constexpr std::size_t rounds = 3;
  for (std::size_t round = 0; round < rounds; ++round) {
    const std::string_view bytes = setup.get_payload(round, large_message_size);
    EXPECT_TRUE(setup.is_echoed(setup.client, bytes));
    setup.put(bytes);
    EXPECT_TRUE(setup.get(large_message_size) == bytes);
  }
  for (std::size_t link_index = 0; link_index < dual_link_network::link_count; ++link_index) {
    const rail_stats rail = setup.get_rail_stats(link_index);
    EXPECT_THAT(rail.local_address, testing::StartsWith(dual_link_network::get_client_host(link_index)));
    EXPECT_EQ(rail.domain, dual_link_network::get_client_ports()[link_index]);
    EXPECT_EQ(rail.provider, get_channel_provider());
    const traffic_stats& traffic = rail.traffic;
    EXPECT_THAT((std::array{traffic.bytes_sent, traffic.bytes_received, traffic.bytes_put, traffic.bytes_got}),
                testing::Each(testing::Gt(10'000)));
    EXPECT_TRUE(setup.log_contains(rail.domain + " is up")) << setup.log_text;
  }
  EXPECT_EQ(setup.get_rail_stats(0).traffic.bytes_sent + setup.get_rail_stats(1).traffic.bytes_sent,
            rounds * large_message_size);
  EXPECT_EQ(setup.client.stats().bytes_put, rounds * large_message_size);
}

TEST_F(ChannelRails, SlowRailReceivesLessTraffic) {
  two_rail_setup setup({.rail_timeout = 10s});
  setup.connect_both_rails();
  setup.throttle_link(0, 2);
  for (std::size_t round = 0; round < 5; ++round) setup.put(setup.get_payload(round, large_message_size));
  EXPECT_LT(2 * setup.get_rail_stats(0).traffic.bytes_put, setup.get_rail_stats(1).traffic.bytes_put);
}

TEST_F(ChannelRails, SurvivesCutOfEachLinkUnderLoad) {
  two_rail_setup setup;
  setup.connect_both_rails();
  traffic_generator traffic(setup);
  for (const std::size_t link_index : {0U, 1U, 0U}) {
    ASSERT_NO_FATAL_FAILURE(traffic.expect_progress());
    const rail_stats before = setup.get_rail_stats(link_index);
    setup.log_text.clear();
    setup.run_blocking([&] { setup.cut_link(link_index); });
    setup.run_until([&] { return setup.log_contains(before.domain + " is down") || !setup.client.is_open(); });
    ASSERT_NO_FATAL_FAILURE(traffic.expect_progress());
    const rail_stats lost = setup.get_rail_stats(link_index);
    EXPECT_FALSE(lost.up);
    EXPECT_GT(lost.losses, before.losses);
    EXPECT_GE(lost.traffic.bytes_put, before.traffic.bytes_put);

    setup.run_blocking([&] { setup.restore_link(link_index); });
    setup.run_until([&] {
      return setup.get_rail_stats(link_index).traffic.bytes_put > lost.traffic.bytes_put || !setup.client.is_open();
    });
    EXPECT_TRUE(setup.log_contains(before.domain + " has rejoined")) << setup.log_text;
  }
  traffic.finish();
  EXPECT_EQ(setup.client.rails().size(), 2);
}

TEST_F(ChannelRails, BrokenRailFailsOverWithoutTimeout) {
  if (uses_verbs()) GTEST_SKIP() << "Soft-RoCE reports a link failure only when its device is removed";
  two_rail_setup setup({.peer_timeout = 0s, .rail_timeout = 1h});
  setup.connect_both_rails();
  traffic_generator traffic(setup);
  for (std::uint64_t round = 0; round < 6; ++round) {
    ASSERT_NO_FATAL_FAILURE(traffic.expect_progress());
    break_socket(address::parse(setup.get_rail_stats(round % 2).local_address));
    const auto has_rejoined = [&](const rail_stats& rail) { return rail.losses == round / 2 + 1 && rail.up; };
    setup.run_until([&] { return has_rejoined(setup.get_rail_stats(round % 2)); });
  }
  traffic.finish();
  EXPECT_TRUE(setup.log_contains("the connection was lost"));
}

TEST_F(ChannelRails, LostRailWritesNothingAfterLinkIsRestored) {
  two_rail_setup setup;
  setup.connect_both_rails();
  setup.put(setup.get_payload(0, large_message_size));
  setup.cut_link(1);
  setup.put(setup.get_payload(1, large_message_size));
  setup.run_until([&] { return !setup.get_rail_stats(1).up; });
  setup.put(setup.get_payload(2, large_message_size));
  setup.restore_link(1);
  setup.run_until([&] { return setup.get_rail_stats(1).up; });
  setup.run_for(1s);
  EXPECT_TRUE(setup.get(large_message_size) == setup.get_payload(2, large_message_size));
}

TEST_F(ChannelRails, ChannelFailsOnlyWhenAllRailsAreLost) {
  two_rail_setup setup({.peer_timeout = 2 * get_short_timeout(), .rail_timeout = get_short_timeout() / 2});
  setup.connect_both_rails();
  setup.cut_link(0);
  EXPECT_TRUE(setup.is_echoed(setup.client, setup.get_payload(0, large_message_size)));
  setup.cut_link(1);
  EXPECT_THAT(setup.get_receive_error(setup.client), Is(asio::error::timed_out));
  EXPECT_FALSE(setup.get_rail_stats(0).up || setup.get_rail_stats(1).up);
}

TEST_F(ChannelRails, KilledPeerResetsAllRails) {
  two_rail_setup setup({.peer_timeout = 0s, .rail_timeout = 1h});
  setup.connect_both_rails();
  setup.server.kill();
  EXPECT_THAT(setup.get_receive_error(setup.client), Is(asio::error::connection_reset));
}

TEST_F(ChannelRails, ConnectNeedsOneRailAndOtherJoinsLater) {
  two_rail_setup setup;
  setup.cut_link(0);
  setup.memory =
      setup.connect_to_echo_server(setup.client, std::array{setup.get_server_address(0), setup.get_server_address(1)});
  EXPECT_EQ(setup.client.remote_address(), setup.get_server_address(1));
  EXPECT_TRUE(setup.is_echoed(setup.client, "one rail"));
  setup.restore_link(0);
  setup.run_until([&] { return setup.get_rail_stats(0).up; });
  while (setup.get_rail_stats(0).traffic.bytes_put == 0) setup.put(setup.get_payload(0, large_message_size));
}

TEST_F(ChannelRails, DiscoveryIsOptInAndLimitedToLocalSubnets) {
  two_rail_setup setup({.discover_rails = true});
  setup.connect_to_echo_server(setup.client, setup.get_server_address(0));
  setup.run_until([&] { return setup.get_rail_stats(1).up; });
  EXPECT_EQ(setup.get_rail_stats(1).domain, dual_link_network::get_client_ports()[1]);
  EXPECT_EQ(setup.client.rails().size(), 2);

  channel default_client(setup.fabric);
  setup.connect_to_echo_server(default_client, setup.get_server_address(0));
  log_capture log;
  channel restricted_client(
      weft::fabric(setup.context.get_executor(), log.make_options({dual_link_network::get_client_ports()[0]})),
      {.discover_rails = true});
  setup.connect_to_echo_server(restricted_client, setup.get_server_address(0));
  setup.run_for(300ms);
  EXPECT_EQ(default_client.rails().size(), 1);
  EXPECT_EQ(restricted_client.rails().size(), 1);
  EXPECT_FALSE(log.log_contains("cannot open")) << log.log_text;
}

class ChannelAddresses : public testing::Test, public log_capture, public channel_loop {
 protected:
  ChannelAddresses() : channel_loop(make_options()) {}

  channel_listener first{fabric, {get_routes()[0].server, reserve_unused_port()}};
  channel_listener second{fabric, {get_routes()[1].server, reserve_unused_port()}};
  std::vector<address> addresses{first.local_address(), second.local_address()};
  channel client{fabric};
};

TEST_F(ChannelAddresses, AddressesOfDifferentServersAreNotCombined) {
  wait_for_result(client.async_connect(addresses, as_pending));
  channel server = wait_for_result((client.remote_address() == addresses[0] ? first : second).async_accept(as_pending));
  run_until([&] { return log_contains("another server"); });
  EXPECT_EQ(client.rails().size(), 1);
  EXPECT_EQ(send_and_receive(client, server, "one server"), "one server");
}

TEST_F(ChannelAddresses, ErrorNamesEachAddressWhenAllFail) {
  first.close();
  second.close();
  EXPECT_THAT(wait(client.async_connect(addresses, as_pending)), Is(asio::error::connection_refused));
  EXPECT_THAT(client.error_text(), AllOf(HasSubstr(addresses[0].to_string()), HasSubstr(addresses[1].to_string())));
}

TEST_F(ChannelAddresses, AddressCountMustBeOneToEight) {
  for (const std::size_t count : {0U, 9U}) {
    EXPECT_THAT(wait(client.async_connect(std::vector(count, addresses[0]), as_pending)),
                Is(asio::error::invalid_argument));
  }
  wait_for_result(client.async_connect(std::vector(8, addresses[0]), as_pending));
  channel server = wait_for_result(first.async_accept(as_pending));
  run_until([&] { return server.rails().size() == 8; });
  const std::string bytes = make_long_pattern(large_message_size);
  EXPECT_TRUE(send_and_receive(client, server, bytes) == bytes);
  EXPECT_THAT(wait(first.async_accept(with_timeout(10ms, as_pending))), Is(asio::error::timed_out));
}

}  // namespace
}  // namespace weft::test
