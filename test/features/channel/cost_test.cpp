// The cost of a channel's messages on a NIC: stalls, copies, registrations and locked memory.

#include <fstream>
#include <list>
#include <regex>
#include <thread>

#include "engine/engine.hpp"
#include "support/channels.hpp"
#include "support/resources.hpp"

namespace weft::test {
namespace {

/// The sum of receiver-not-ready NAKs over all Soft-RoCE devices.
std::uint64_t count_rnr_naks() {
  const std::string listing = process({"rdma", "statistic", "show", "link"}).wait().out;
  const std::regex counter("rcvd_rnr_err ([0-9]+)");
  std::uint64_t sum = 0;
  for (std::sregex_iterator next(listing.begin(), listing.end(), counter), end; next != end; ++next) {
    sum += std::stoull(next->str(1));
  }
  return sum;
}

/// Receives until EOF, and prints the byte count. Every 50 messages, `args[0]` selects a pause with the loop running
/// ("loop_running"), a pause with the loop blocked ("loop_blocked"), or none ("prompt").
const child_process_entry paced_reader("paced-reader", [](const child_process_entry::arguments& args) {
  channel_loop test_loop;
  channel_listener listener(test_loop.fabric, channel_loop::get_ephemeral_address());
  child_process_entry::print_line(listener.local_address().to_string());
  channel peer = test_loop.wait_for_result(listener.async_accept(as_pending));
  std::string receive_buffer(large_message_size, '\0');
  std::size_t bytes = 0;
  for (std::size_t count = 0;; ++count) {
    if (count % 50 == 0 && args.at(0) == "loop_running") test_loop.run_for(30ms);
    if (count % 50 == 0 && args.at(0) == "loop_blocked") std::this_thread::sleep_for(30ms);
    const auto received = peer.async_receive(asio::buffer(receive_buffer), as_pending);
    if (test_loop.wait(received)) break;
    bytes += received.value();
  }
  child_process_entry::print_line(std::to_string(bytes));
});

class ReceiverNotReady : public testing::TestWithParam<const char*>, public channel_loop {
 protected:
  void SetUp() override {
    if (!uses_verbs()) GTEST_SKIP() << "only verbs counts receiver-not-ready NAKs; the strict NIC tests cover tcp";
  }
};

TEST_P(ReceiverNotReady, NeverStallsChannelAtAnySize) {
  process reader = paced_reader.start({GetParam()});
  const std::uint64_t before = count_rnr_naks();
  channel client(fabric);
  wait_for_result(client.async_connect(address::parse(reader.read_line()), as_pending));
  const std::string data = make_long_pattern(large_message_size);
  std::size_t bytes = 0;
  using message_batch = std::pair<std::size_t, int>;
  for (const auto& [size, count] :
       {message_batch{4096, 500}, {64, 500}, {8000, 100}, {100'000, 20}, {large_message_size, 2}}) {
    for (int sent = 0; sent < count; ++sent)
      bytes += wait_for_result(client.async_send(asio::buffer(data, size), as_pending));
  }
  wait_for_result(client.async_shutdown(as_pending));
  EXPECT_EQ(run_blocking([&] { return reader.read_line(); }), std::to_string(bytes));
  EXPECT_EQ(count_rnr_naks(), before);
}

INSTANTIATE_TEST_SUITE_P(Reader, ReceiverNotReady, testing::Values("prompt", "loop_running", "loop_blocked"),
                         [](const auto& info) { return info.param; });

class ChannelCost : public testing::Test, public channel_loop {
 protected:
  /// Sends `message`, and returns the number of registrations that the sender made.
  std::uint64_t count_send_registrations(const std::string& message) {
    const std::uint64_t before = client.stats().registrations;
    EXPECT_TRUE(send_and_receive(client, server, message) == message);
    return client.stats().registrations - before;
  }

  [[nodiscard]] bool pins_memory() const { return client.limits().needs_registration; }

  connected_pair<channel> connection = make_channel_pair();
  channel& client = connection.client;
  channel& server = connection.server;
};

TEST_F(ChannelCost, NakCounterDetectsMessageWithoutPostedReceive) {
  if (!uses_verbs()) GTEST_SKIP() << "only verbs counts receiver-not-ready NAKs";
  if (uses_rdm_rails()) GTEST_SKIP() << "requires a msg_endpoint, which an RDM provider does not support";
  auto [sender, idle_receiver] = make_msg_pair();
  const std::uint64_t before = count_rnr_naks();
  sender.async_send(asio::buffer("x", 1), asio::detached);
  run_until([&] { return count_rnr_naks() > before; });
}

TEST_F(ChannelCost, EagerMessageIsCopiedOnceOnEachSide) {
  const std::string message = make_pattern(4096);
  for (int count = 0; count < 100; ++count) ASSERT_EQ(send_and_receive(client, server, message), message);
  EXPECT_EQ(client.stats().bytes_copied, 100 * message.size());
  EXPECT_EQ(server.stats().bytes_copied, 100 * message.size());
}

/// The number of `write` calls that this thread has made, if the kernel counts them.
std::optional<std::uint64_t> count_write_calls() {
  std::ifstream counters("/proc/thread-self/io");
  std::string name;
  for (std::uint64_t count = 0; counters >> name >> count;) {
    if (name == "syscw:") return count;
  }
  return std::nullopt;
}

// tcp 1.17 would write to a socket pair for each completion. It sends data with `send`, which is not counted.
TEST(ChannelSystemCalls, BusyQueueIsNotSignalled) {
  if (!count_write_calls()) GTEST_SKIP() << "the kernel has no I/O accounting";
  fabric_options options = make_test_options();
  options.busy_poll = 1s;
  channel_loop test_loop(options);
  auto [client, server] = test_loop.make_channel_pair();
  if (client.provider() != "tcp" || uses_rdm_rails() || client.limits().needs_registration)
    GTEST_SKIP() << "only connections on plain tcp are affected";
  const std::uint64_t before = *count_write_calls();
  for (int count = 0; count < 200; ++count) ASSERT_EQ(test_loop.send_and_receive(client, server, "ping"), "ping");
  EXPECT_LT(*count_write_calls() - before, 50U);
}

/// Calls `action` once, at the start of the next `fi_trywait` on a completion queue of a tcp fabric.
class trywait_hook {
 public:
  trywait_hook(const fabric& owner, std::function<void()> action) : action_(std::move(action)) {
    const auto engine = detail::engine::from(detail::access::core(owner));
    const detail::engine::guard lock(*engine);
    const detail::ofi::info entry = detail::ofi::duplicate_info(nullptr);
    entry->ep_attr->type = FI_EP_MSG;
    entry->domain_attr->name = ::strdup("lo");
    fabric_ = &engine->get_domain(*engine->get_connected_providers().front(), *entry).get_fabric();
    original_ops_ = std::exchange(fabric_->ops, &hooked_ops_);
    hooked_ops_ = *original_ops_;
    hooked_ops_.trywait = [](fid_fabric* target, fid** queues, int count) {
      if (queues[0]->fclass == FI_CLASS_CQ && current->action_) std::exchange(current->action_, nullptr)();
      return current->original_ops_->trywait(target, queues, count);
    };
    current = this;
  }
  trywait_hook(const trywait_hook&) = delete;
  trywait_hook& operator=(const trywait_hook&) = delete;
  ~trywait_hook() { fabric_->ops = original_ops_; }

 private:
  static inline trywait_hook* current = nullptr;

  std::function<void()> action_;
  fid_fabric* fabric_ = nullptr;
  fi_ops_fabric* original_ops_ = nullptr;
  fi_ops_fabric hooked_ops_{};
};

// tcp 1.17 serves the request inside `fi_trywait`, and reports the partial write only through the removed signal.
TEST(TcpWakeup, GetThatArrivesDuringTrywaitCompletes) {
  fabric_loop client_loop;
  fabric_loop server_loop;
  const auto run_both_until_done = [&](const pending_base& operation) {
    const auto deadline = std::chrono::steady_clock::now() + process::default_timeout;
    while (!operation.is_done() && std::chrono::steady_clock::now() < deadline) {
      for (fabric_loop* side : {&client_loop, &server_loop}) {
        side->context.restart();
        const auto work = asio::make_work_guard(side->context);
        side->context.poll_one();
      }
    }
    return operation.is_done();
  };
  msg_listener listener(server_loop.fabric, fabric_loop::get_ephemeral_address());
  msg_endpoint client(client_loop.fabric);
  const auto accepted = listener.async_accept(as_pending);
  ASSERT_TRUE(run_both_until_done(client.async_connect(listener.local_address(), as_pending)));
  msg_endpoint server = server_loop.wait_for_result(accepted);
  if (client.provider() != "tcp" || client.limits().needs_registration)
    GTEST_SKIP() << "only connections on plain tcp are affected";

  std::string source(32 << 20, 'x');
  std::string destination(source.size(), '?');
  const grant exported = server.expose(asio::buffer(source), remote_access::read);
  std::optional<pending<error_code, std::size_t>> get;
  const trywait_hook hook(server_loop.fabric, [&] {
    get.emplace(client.async_get(asio::buffer(destination), exported.ticket(), 0, as_pending));
  });
  server.async_send(asio::buffer("wake"), asio::detached);
  std::array<char, 8> message{};
  client.async_receive(asio::buffer(message), asio::detached);
  server_loop.run_until([&] { return get.has_value(); });
  ASSERT_TRUE(run_both_until_done(*get));
  EXPECT_TRUE(destination == source);
}

// From 1.18, tcp copies a packet of up to this size before it calls `sendmsg`, so no copy may be deferred.
const child_process_entry large_inject_size("large-inject-size", [](const child_process_entry::arguments& /*args*/) {
  ::setenv("FI_TCP_MAX_INJECT", "40000", 1);
  channel_loop test_loop;
  auto [client, server] = test_loop.make_channel_pair();
  for (std::uint32_t seed = 0; seed < 3; ++seed) {
    const std::string long_part = make_pattern(128 << 10, seed);
    const std::string short_part = make_pattern(36 << 10, seed + 3);
    test_loop.wait_for_result(
        client.async_send(std::array{asio::buffer(long_part), asio::buffer(short_part)}, as_pending));
    EXPECT_TRUE(test_loop.receive(server) == long_part + short_part) << seed;
  }
});

TEST(ChannelSystemCalls, PacketThatProviderCopiesHasItsPayload) { expect_success(large_inject_size); }

TEST_F(ChannelCost, ExtraCopiesForSlowReaderAreCounted) {
  // An atomic is ordered after the preceding message, so each message arrives in its own packet. The packet is too
  // large to retain for it, so the message is copied.
  std::uint64_t word = 0;
  const grant exposed = server.expose(asio::buffer(&word, sizeof word), remote_access::read_write);
  for (int count = 0; count < 20; ++count) {
    send(client, "0123456789");
    wait_for_result(client.async_fetch_add(exposed.ticket(), 0, 1, as_pending));
  }
  for (int count = 0; count < 20; ++count) ASSERT_EQ(receive(server), "0123456789");
  if (uses_shared_memory()) {
    EXPECT_EQ(server.stats().bytes_copied, 200U) << "a message stays in the shared queue until it is received";
    return;
  }
  EXPECT_GT(server.stats().bytes_copied, 300U);
  EXPECT_LE(server.stats().bytes_copied, 400U);
}

TEST_F(ChannelCost, LargeMessageNeedsOneRegistration) {
  std::string message = make_long_pattern(8U << 20U);
  // The second message carries its key without a request.
  for (int round = 0; round < 2; ++round) EXPECT_EQ(count_send_registrations(message), pins_memory() ? 1U : 0U);
  EXPECT_EQ(server.stats().registrations, pins_memory() ? 2U : 0U);
  const memory_region without_rights(fabric, asio::buffer(message));
  EXPECT_EQ(count_send_registrations(message), pins_memory() ? 1U : 0U);
}

TEST_F(ChannelCost, LargeMessageFromRegionWithRightsNeedsNoRegistration) {
  SKIP_WITHOUT_ZERO_COPY();
  std::string message = make_long_pattern(8U << 20U);
  const memory_region region(fabric, asio::buffer(message), remote_access::read);
  for (int round = 0; round < 2; ++round) EXPECT_EQ(count_send_registrations(message), 0U);
  EXPECT_EQ(client.stats().bytes_copied, 0U);
}

TEST_F(ChannelCost, LargeMessageFromPoolWithRightsIntoRegionNeedsNoRegistration) {
  buffer_pool pool(fabric, 2, large_message_size, remote_access::read);
  const lease block = pool.try_acquire();
  const std::string message = make_long_pattern(large_message_size);
  asio::buffer_copy(block.buffer(), asio::buffer(message));
  std::string receive_buffer(large_message_size, '\0');
  const memory_region region(fabric, asio::buffer(receive_buffer));
  const auto received = server.async_receive(region.buffer(), as_pending);
  wait_for_result(client.async_send(asio::buffer(block.buffer(), large_message_size), as_pending));
  wait_for_result(received);
  EXPECT_TRUE(receive_buffer == message);
  EXPECT_EQ(fabric.stats().traffic.registrations, 0U);
}

TEST_F(ChannelCost, GrantInsideRegionWithRightsNeedsNoRegistrationAndIsRevocable) {
  if (uses_shared_memory()) GTEST_SKIP() << "no port is in use, so the region is registered for the first grant";
  std::string memory(300'000, '.');
  const memory_region region(fabric, asio::buffer(memory), remote_access::read_write);
  const std::uint64_t before = fabric.stats().registered_bytes;
  grant exposed = server.expose(asio::buffer(&memory[1000], 100'000), remote_access::write);
  EXPECT_EQ(fabric.stats().registered_bytes, before);

  const ticket target = exposed.ticket();
  std::string bytes = "put";
  wait_for_result(client.async_put(asio::buffer(bytes), target, 2, as_pending));
  EXPECT_THAT(wait(client.async_get(asio::buffer(bytes), target, 0, as_pending)), Is(asio::error::access_denied));
  wait_for_result(exposed.async_revoke(as_pending));
  EXPECT_THAT(wait(client.async_put(asio::buffer(bytes), target, 0, as_pending)), Is(asio::error::access_denied));
  EXPECT_EQ(send_and_receive(client, server, "open"), "open");
  EXPECT_EQ(memory.substr(999, 8), "...put..");
}

TEST_F(ChannelCost, GrantWithMoreRightsThanRegionIsRegisteredSeparately) {
  if (uses_rdm_rails()) GTEST_SKIP() << "an RDM rail registers a grant only on its first use";
  std::string memory(300'000, '.');
  const memory_region region(fabric, asio::buffer(memory), remote_access::read);
  const std::uint64_t before = fabric.stats().registered_bytes;
  const grant exposed = server.expose(asio::buffer(memory, 100'000), remote_access::write);
  EXPECT_EQ(fabric.stats().registered_bytes, before + 100'000);
  wait_for_result(client.async_put(asio::buffer("put", 3), exposed.ticket(), 0, as_pending));
  EXPECT_EQ(send_and_receive(client, server, "done"), "done");
  EXPECT_TRUE(memory.starts_with("put."));
}

TEST_F(ChannelCost, LargeMessagesArePipelinedAndArriveInOrder) {
  constexpr std::size_t count = 4;
  std::vector<std::string> messages;
  std::vector<std::string> receive_buffers(count, std::string(large_message_size + count, '\0'));
  std::vector<pending<error_code, std::size_t>> transfers;
  for (std::size_t index = 0; index < count; ++index) messages.push_back(make_long_pattern(large_message_size + index));
  // After one large message has been read, later ones are registered and announced before their receive is posted.
  ASSERT_TRUE(send_and_receive(client, server, messages[0]) == messages[0]);
  const bool is_registered = !is_zero_copy_disabled() && client.limits().needs_registration;
  const std::uint64_t before = fabric.stats().registered_bytes;
  for (const std::string& message : messages) transfers.push_back(client.async_send(asio::buffer(message), as_pending));
  EXPECT_GE(fabric.stats().registered_bytes - before, is_registered ? count * large_message_size : 0);

  for (std::string& receive_buffer : receive_buffers)
    transfers.push_back(server.async_receive(asio::buffer(receive_buffer), as_pending));
  for (std::size_t index = 0; index < count; ++index) {
    EXPECT_EQ(wait_for_result(transfers[index]), messages[index].size());
    EXPECT_EQ(wait_for_result(transfers[count + index]), messages[index].size());
    EXPECT_TRUE(receive_buffers[index].starts_with(messages[index]));
  }
}

const child_process_entry two_hundred_channels("two-hundred-channels", [](const child_process_entry::arguments& args) {
  drop_privileges();
  channel_loop test_loop;
  std::list<channel> clients;
  const address server = address::parse(args.at(0));
  while (clients.size() < 200) {
    channel& client = clients.emplace_back(test_loop.fabric, channel_options{.peer_timeout = 0s});
    test_loop.wait_for_result(client.async_connect(server, as_pending));
  }
  for (channel& client : clients) EXPECT_TRUE(test_loop.is_echoed(client, make_pattern(4096)));
  EXPECT_TRUE(test_loop.is_echoed(clients.front(), make_long_pattern(large_message_size)));
});

const child_process_entry slow_reader_sender("slow-reader-sender", [](const child_process_entry::arguments& /*args*/) {
  drop_privileges();
  channel_loop test_loop;
  auto [client, server] = test_loop.make_channel_pair();
  const std::string message = make_long_pattern(1U << 20U);
  ASSERT_TRUE(test_loop.send_and_receive(client, server, message) == message);
  for (int count = 0; count < 16; ++count) client.async_send(asio::buffer(message), asio::detached);
  EXPECT_LE(test_loop.fabric.stats().registered_bytes, 6U << 20U);
  auto [other_client, other_server] = test_loop.make_channel_pair();
  EXPECT_EQ(test_loop.send_and_receive(other_client, other_server, "ping"), "ping");
  for (int count = 0; count < 16; ++count) ASSERT_TRUE(test_loop.receive(server) == message);
});

TEST(LockedMemory, UnreadLargeMessagesLeaveMemoryForOtherChannels) {
  if (!uses_verbs()) GTEST_SKIP() << "tcp locks no memory";
  expect_success(slow_reader_sender);
}

const child_process_entry plain_echo_server("plain-echo-server", [](const child_process_entry::arguments& /*args*/) {
  drop_privileges();
  channel_loop test_loop;
  channel_listener listener(test_loop.fabric, channel_loop::get_ephemeral_address(), {.peer_timeout = 0s});
  child_process_entry::print_line(listener.local_address().to_string());
  for (std::list<channel> peers;;) {
    asio::co_spawn(test_loop.context,
                   echo_messages(peers.emplace_back(test_loop.wait_for_result(listener.async_accept(as_pending)))),
                   asio::detached);
  }
});

TEST(LockedMemory, TwoHundredChannelsFitInEightMebibytesOnEachSide) {
  if (!uses_verbs()) GTEST_SKIP() << "tcp locks no memory";
  process server = plain_echo_server.start();
  expect_success(two_hundred_channels, {server.read_line()});
}

}  // namespace
}  // namespace weft::test
