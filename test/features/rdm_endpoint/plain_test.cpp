// Endpoints without introductions, tested against a raw libfabric peer, and the contact files that distribute their
// addresses.

#include <array>
#include <cstring>
#include <fstream>
#include <set>
#include <sstream>

#include "features/rdm_endpoint/raw_libfabric_peer.hpp"
#include "features/rdm_endpoint/rdm_fixture.hpp"

namespace weft::test {
namespace {

// Echoes each message with tag + 1. On an empty message, first writes to the address and key in its arguments.
const child_process_entry raw_echo_peer("rdm-raw-echo-peer", [](const child_process_entry::arguments& arguments) {
  raw_libfabric_peer self(arguments[0], address::parse(arguments[1]));
  child_process_entry::print_line(self.get_contact_line());
  std::string buffer(1 << 20, '\0');
  for (;;) {
    const fi_cq_tagged_entry entry = self.post_and_wait([&] {
      return fi_trecv(self.get_endpoint(), buffer.data(), buffer.size(), nullptr, FI_ADDR_UNSPEC, 40, 0, nullptr);
    });
    if (buffer.starts_with("quit")) return;
    if (entry.len == 0) {
      self.post_and_wait([&] {
        return fi_write(self.get_endpoint(), self.memory.data(), 8, nullptr, self.peer, std::stoull(arguments[2]),
                        std::stoull(arguments[3]), nullptr);
      });
    }
    self.post_and_wait([&] {
      return fi_tsend(self.get_endpoint(), buffer.data(), entry.len, nullptr, self.peer, entry.tag + 1, nullptr);
    });
  }
});

// Sends messages of several sizes, each with its size as the tag and the empty one last, then waits to be killed.
const child_process_entry raw_sender("rdm-raw-sender", [](const child_process_entry::arguments& arguments) {
  raw_libfabric_peer self(arguments[0], address::parse(arguments[1]));
  child_process_entry::print_line(self.get_contact_line());
  const std::array texts{make_pattern(100), make_pattern(300000), make_pattern(100000), make_pattern(0)};
  for (const std::string& text : texts) self.start_send(text, text.size());
  for (;;) self.poll();
});

class RdmPlain : public RdmFixture {};

INSTANTIATE_TEST_SUITE_P(On, RdmPlain, testing::ValuesIn(get_rdm_providers()), get_provider_label);

TEST_P(RdmPlain, InteroperatesWithRawLibfabricPeer) {
  for (const bool zero_copy : {false, true}) {
    rdm_endpoint endpoint = open({.introductions = false, .zero_copy = zero_copy});
    std::uint64_t local_word = 0;
    const grant exposed = endpoint.expose(asio::buffer(&local_word, sizeof local_word), remote_access::write);
    const raw_ticket raw = exposed.ticket().raw();
    process child = raw_echo_peer.start(
        {GetParam(), endpoint.local_address().to_string(), std::to_string(raw.address), std::to_string(raw.key)});
    std::string name;
    raw_ticket remote_raw;
    std::istringstream(child.read_line()) >> name >> remote_raw.address >> remote_raw.key;
    const peer other = endpoint.add_peer(address::parse(name));
    const ticket remote_ticket = ticket::from_raw(remote_raw.address, remote_raw.key, 32);

    std::array<std::uint64_t, 2> expected_text{7, 8};
    wait_for_result(endpoint.async_put(asio::buffer(expected_text, 8), other, remote_ticket, 0, as_pending));
    wait_for_result(endpoint.async_get(asio::buffer(expected_text), other, remote_ticket, 0, as_pending));
    EXPECT_THAT(expected_text, testing::ElementsAre(7, 20));
    const auto added = endpoint.async_fetch_add(other, remote_ticket, 8, 5, as_pending);
    if (endpoint.limits().atomics) {
      EXPECT_EQ(wait_for_result(added), 20U);
      EXPECT_EQ(wait_for_result(endpoint.async_compare_swap(other, remote_ticket, 8, 25, 0, as_pending)), 25U);
    } else {
      EXPECT_THAT(wait(added), Is(asio::error::operation_not_supported));
    }

    const std::size_t large = std::min<std::size_t>(300000, endpoint.limits().max_message_size);
    for (const std::size_t size : std::array<std::size_t, 3>{5, large, 0}) {
      const std::string text = make_pattern(size);
      send(endpoint, other, text, 40);
      const received_message echo = receive(endpoint, zero_copy ? match::tag(41).from(other) : match::tag(41), size);
      EXPECT_TRUE(echo.text == text);
      EXPECT_EQ(echo.tag, 41U);
      EXPECT_EQ(echo.sender, other);
    }
    run_until([&] { return local_word == 7; });
    // Where memory must be registered, messages of these sizes are copied in any case.
    EXPECT_EQ(endpoint.stats().bytes_zero_copy > 0, zero_copy && !endpoint.limits().needs_registration);
    send(endpoint, other, "quit", 40);
    EXPECT_EQ(run_blocking([&] { return child.wait(); }).status, 0);
  }
}

TEST_P(RdmPlain, MessageFromDeadSenderIsDeliveredOrFailsReceive) {
  rdm_endpoint server = open(plain_options);
  process child = raw_sender.start({GetParam(), server.local_address().to_string()});
  const std::string contact_line = child.read_line();
  const peer sender = server.add_peer(address::parse(contact_line.substr(0, contact_line.find(' '))));
  receive(server, match::tag(0));
  kill_process(child);
  server.remove_peer(sender);
  run_for(100ms);  // Lets the provider free its state for the sender.

  EXPECT_EQ(receive(server, match::tag(100)).text, make_pattern(100));
  for (const std::size_t size : {300000U, 100000U}) {
    std::string buffer(size, '\0');
    const auto received = server.async_receive_from(asio::buffer(buffer), match::tag(size), as_pending);
    const error_code ec = wait(received);
    if (on_rxm) {
      EXPECT_THAT(ec, Is(asio::error::message_size));
      EXPECT_EQ(received.value().size, size);
      EXPECT_THAT(server.error_text(), testing::HasSubstr("libfabric 1.22"));
    } else {
      EXPECT_TRUE(ec ? ec == asio::error::connection_reset : buffer == make_pattern(size)) << ec.message();
    }
  }
  rdm_endpoint other = open(plain_options);
  send(other, other.add_peer(server.local_address()), "alive", 1);
  EXPECT_EQ(receive(server, match::tag(1)).text, "alive");
}

TEST_P(RdmPlain, RejectsOperationsUnsafeOnRxm) {
  if (!on_rxm) GTEST_SKIP() << "this provider is not ofi_rxm";
  rdm_endpoint client = open(plain_options);
  rdm_endpoint server = open(plain_options);
  const peer to_server = client.add_peer(server.local_address());
  const std::string max_message = make_pattern(16384);
  EXPECT_EQ(client.limits().max_message_size, max_message.size());
  EXPECT_THAT(wait(start_send(client, to_server, max_message + '!')), Is(asio::error::message_size));
  EXPECT_THAT(client.error_text(), testing::HasSubstr("use introductions"));
  send(client, to_server, max_message, 1);
  send(client, to_server, "behind it", 2);
  receive(server, match::tag(2));
  client.close();
  EXPECT_TRUE(receive(server, match::tag(1), max_message.size()).text == max_message);
}

// tcp's native RDM endpoints keep one list of unexpected messages per domain.
TEST_P(RdmPlain, EndpointsOfOneFabricHaveSeparateMessageQueues) {
  rdm_endpoint sender = open(plain_options);
  rdm_endpoint first = open(plain_options);
  rdm_endpoint second = open(plain_options);
  std::ignore = first.add_peer(sender.local_address());
  const peer to_first = sender.add_peer(first.local_address());
  send(sender, to_first, "the first's", 1);
  send(sender, to_first, "behind it", 2);
  receive(first, match::tag(2));
  send(sender, sender.add_peer(second.local_address()), "the second's", 1);
  ASSERT_EQ(receive(second, match::tag(1)).text, "the second's");
  EXPECT_EQ(receive(first, match::tag(1)).text, "the first's");

  std::set<std::string> names;
  for (const port_stats& port : fabric.stats().ports) EXPECT_TRUE(names.insert(port.domain).second) << port.domain;
  EXPECT_EQ(fabric.stats().traffic.messages_received, 3U);
}

TEST_P(RdmPlain, RejectsWildcardAddress) {
  if (on_shm) GTEST_SKIP() << "shm has no interfaces";
  EXPECT_THAT([&] { rdm_endpoint(fabric, address("0.0.0.0", 0), plain_options); },
              testing::ThrowsMessage<setup_error>(testing::HasSubstr("one endpoint for each")));
}

const child_process_entry plain_sender("rdm-plain-sender", [](const child_process_entry::arguments& arguments) {
  rdm_loop self(arguments[0]);
  rdm_endpoint endpoint = self.open(plain_options);
  const peer to = endpoint.add_peer(address::parse(arguments[1]));
  child_process_entry::print_line(endpoint.local_address().to_string());
  self.send(endpoint, to, make_pattern(std::stoul(arguments[2])), 1);
  self.send(endpoint, to, "next", 1);
  self.receive(endpoint, match::tag(0));
});

TEST_P(RdmPlain, OversizedMessageFailsOnlyItsReceive) {
  for (const bool zero_copy : {false, true}) {
    rdm_endpoint server = open({.introductions = false, .zero_copy = zero_copy});
    const std::size_t size = std::min<std::size_t>(3000000, server.limits().max_message_size);
    std::string buffer(6000, 'x');
    std::vector<asio::mutable_buffer> segments;
    for (std::size_t offset = 0; offset < 5000; offset += 1250) segments.emplace_back(&buffer[offset], 1250);
    const auto received = server.async_receive_from(segments, match::tag(1), as_pending);
    process child = plain_sender.start({GetParam(), server.local_address().to_string(), std::to_string(size)});
    const peer sender = server.add_peer(address::parse(child.read_line()));
    EXPECT_THAT(wait(received), Is(asio::error::message_size));
    EXPECT_EQ(buffer.substr(5000), std::string(1000, 'x'));
    EXPECT_EQ(receive(server, match::tag(1)).text, "next");
    send(server, sender, "quit");
    EXPECT_EQ(run_blocking([&] { return child.wait(); }).status, 0);
  }
}

// Prints its address and a revoked key, then echoes messages.
const child_process_entry revoking_server("rdm-revoking-server", [](const child_process_entry::arguments& arguments) {
  rdm_loop self(arguments[0]);
  rdm_endpoint endpoint = self.open(plain_options);
  const peer client = endpoint.add_peer(address::parse(arguments[1]));
  std::uint64_t memory = 0;
  grant dropped = endpoint.expose(asio::buffer(&memory, sizeof memory), remote_access::read_write);
  const raw_ticket raw = dropped.ticket().raw();
  dropped = {};
  child_process_entry::print_line(endpoint.local_address().to_string() + ' ' + std::to_string(raw.address) + ' ' +
                                  std::to_string(raw.key));
  for (;;) self.send(endpoint, client, self.receive(endpoint, match::tag(0)).text + std::to_string(memory));
});

TEST_P(RdmPlain, DeniedAccessFailsAndPeerStaysReachable) {
  if (on_shm) GTEST_SKIP() << "shm does not report a denied access";
  rdm_endpoint client = open(plain_options);
  process child = revoking_server.start({GetParam(), client.local_address().to_string()});
  std::string name;
  raw_ticket raw;
  std::istringstream(child.read_line()) >> name >> raw.address >> raw.key;
  const peer server = client.add_peer(address::parse(name));
  const ticket revoked = ticket::from_raw(raw.address, raw.key, 8);
  for (const bool writes : {true, false}) {
    std::array<char, 8> buffer{'x'};
    const auto echo = client.async_receive_from(asio::buffer(buffer), match::tag(0).from(server), as_pending);
    EXPECT_TRUE(wait(writes ? client.async_put(asio::buffer(buffer), server, revoked, 0, as_pending)
                            : client.async_get(asio::buffer(buffer), server, revoked, 0, as_pending))
                    .failed());
    send(client, server, "echo");
    EXPECT_EQ(std::string(buffer.data(), wait_for_result(echo).size), "echo0");
  }
}

TEST_P(RdmPlain, UnknownSenderIsAnonymousAndReceivesAreCancellable) {
  rdm_endpoint server = open(plain_options);
  rdm_endpoint known = open(plain_options);
  rdm_endpoint unknown_client = open(plain_options);
  const peer from_known = server.add_peer(known.local_address());
  std::array<char, 4> buffer{};
  const peer to_server = unknown_client.add_peer(server.local_address());
  send(unknown_client, to_server, "ping");
  EXPECT_FALSE(receive(server, match::tag(0)).sender);
  const auto directed = server.async_receive_from(asio::buffer(buffer), match::tag(0).from(from_known), as_pending);
  directed.cancel(asio::cancellation_type::total);
  EXPECT_THAT(wait(directed), Is(asio::error::operation_aborted));

  const auto too_short = server.async_receive_from(asio::buffer(buffer), match::tag(0), as_pending);
  send(unknown_client, to_server, "too long");
  EXPECT_THAT(wait(too_short), Is(asio::error::message_size));
  EXPECT_THAT(wait(server.async_next_event(as_pending)), Is(asio::error::operation_not_supported));
  EXPECT_THAT(wait(unknown_client.async_flush(to_server, as_pending)), Is(asio::error::operation_not_supported));
}

TEST_P(RdmPlain, MaskedReceiveMatchesUnexpectedMessageOrIsRejected) {
  rdm_endpoint client = open(plain_options);
  rdm_endpoint server = open(plain_options);
  std::ignore = server.add_peer(client.local_address());
  const peer to_server = client.add_peer(server.local_address());
  send(client, to_server, "early", 0x12);
  send(client, to_server, "late", 0x20);
  receive(server, match::tag(0x20));
  std::array<char, 8> buffer{};
  const auto masked = server.async_receive_from(asio::buffer(buffer), match::tag(0x10, 0xf), as_pending);
  if (on_shm && FI_VERSION_LT(fi_version(), FI_VERSION(1, 22))) {
    EXPECT_THAT(wait(masked), Is(asio::error::operation_not_supported));
    EXPECT_THAT(server.error_text(), testing::HasSubstr("libfabric 1.22"));
  } else {
    EXPECT_EQ(wait_for_result(masked).tag, 0x12U);
  }
}

TEST_P(RdmPlain, SendWaitsForAbsentPeerWhereSupported) {
  const address future_address = get_unused_address();
  rdm_endpoint client = open(plain_options);
  const peer absent = client.add_peer(future_address);
  std::array<char, 8> buffer{};
  const auto reply = client.async_receive_from(asio::buffer(buffer), match::tag(0).from(absent), as_pending);
  const auto cancelled = start_send(client, absent, "never");
  const auto pending_operation = start_send(client, absent, "at last");
  run_for(5ms);
  cancelled.cancel();
  EXPECT_THAT(wait(cancelled), Is(asio::error::operation_aborted));
  if (on_shm) {
    EXPECT_THAT([&] { rdm_endpoint(fabric, future_address, plain_options); },
                testing::ThrowsMessage<setup_error>(testing::HasSubstr("use introductions")));
    return;
  }
  rdm_endpoint server(fabric, future_address, plain_options);
  EXPECT_EQ(receive(server, match::tag(0)).text, "at last");
  send(server, server.add_peer(client.local_address()), "reply");
  EXPECT_EQ(wait_for_result(reply).sender, absent);
}

TEST_P(RdmPlain, CancellingUnmatchedLargeSendKeepsEndpointOpen) {
  if (on_rxm) GTEST_SKIP() << "weft rejects large plain messages on ofi_rxm";
  rdm_endpoint client = open(plain_options);
  rdm_endpoint server = open(plain_options);
  const peer to_server = client.add_peer(server.local_address());
  send(client, to_server, "connect", 1);
  receive(server, match::tag(1));
  std::string large = make_pattern(4 << 20);
  const auto sent = start_send(client, to_server, large, 2);
  sent.cancel();
  EXPECT_THAT(wait(sent), Is(asio::error::operation_aborted));
  std::ranges::fill(large, 'x');
  EXPECT_TRUE(receive(server, match::tag(2), large.size()).text == make_pattern(4 << 20));
  EXPECT_TRUE(client.is_open());
}

const child_process_entry plain_server("rdm-plain-server", [](const child_process_entry::arguments& arguments) {
  rdm_loop self(arguments[0]);
  rdm_endpoint endpoint(self.fabric, address::parse(arguments[1]), plain_options);
  self.send(endpoint, endpoint.add_peer(address::parse(arguments[2])), "here");
  EXPECT_EQ(self.receive(endpoint, match::tag(0)).text, "quit");
});

TEST_P(RdmPlain, CancellingZeroCopyTransferClosesEndpoint) {
  if (on_shm || uses_verbs()) GTEST_SKIP() << "this provider reads from a process that is not polling";
  rdm_loop server_loop(GetParam());
  rdm_endpoint server = server_loop.open(plain_options);
  rdm_endpoint client = open({.introductions = false, .zero_copy = true});
  std::string memory(100'000, 'x');
  std::string buffer(memory.size(), '\0');
  const grant exposed = server.expose(asio::buffer(memory), remote_access::read);
  const peer owner = client.add_peer(server.local_address());
  std::ignore = server.add_peer(client.local_address());
  const auto first_get = client.async_get(asio::buffer(buffer), owner, exposed.ticket(), 0, as_pending);
  const auto work = asio::make_work_guard(server_loop.context);
  for (; !first_get.is_done(); run_for(1ms)) server_loop.run_for(1ms);

  const auto pending_get = client.async_get(asio::buffer(buffer), owner, exposed.ticket(), 0, as_pending);
  pending_get.cancel(asio::cancellation_type::total);
  EXPECT_TRUE(client.is_open());
  pending_get.cancel();
  EXPECT_THAT(wait(pending_get), Is(asio::error::operation_aborted));
  EXPECT_FALSE(client.is_open());
  EXPECT_THAT(client.error_text(), testing::HasSubstr("zero-copy"));
}

TEST_P(RdmPlain, PeerCanRestartAtSameAddress) {
  if (on_shm) GTEST_SKIP() << "weft rejects a fixed name for a plain shm endpoint";
  const address fixed = get_unused_address();
  rdm_endpoint client = open(plain_options);
  const peer server = client.add_peer(fixed);
  for (int run = 0; run < 2; ++run) {
    process child = plain_server.start({GetParam(), fixed.to_string(), client.local_address().to_string()});
    EXPECT_EQ(receive(client, match::tag(0).from(server)).text, "here");
    send(client, server, "quit");
    EXPECT_EQ(run_blocking([&] { return child.wait(); }).status, 0);
  }
}

class ContactFile : public testing::Test, public loop {
 protected:
  ContactFile() { std::filesystem::create_directory(directory); }
  ~ContactFile() override { std::filesystem::remove_all(directory); }

  std::vector<address> read(std::string_view text) const {
    std::ofstream(file, std::ios::binary) << text;
    return read_contact_file(file);
  }

  static auto throws_setup_error(const std::string& expected_text) {
    return testing::ThrowsMessage<setup_error>(testing::HasSubstr(expected_text));
  }

  const std::filesystem::path directory = testing::TempDir() + "weft-contacts-" + std::to_string(::getpid());
  const std::filesystem::path file = directory / "servers";
  const std::vector<address> addresses{{"node1", 7000}, {"::1", 7001}, address::parse("fi_ns://Store")};
};

TEST_F(ContactFile, AcceptsCommonEncodingsAndLineEndings) {
  const std::string clean = "node1:7000\n[::1]:7001\nfi_ns://Store\n";
  std::string utf16_le = "\xff\xfe";
  std::string utf16_be = "\xfe\xff";
  for (const char character : clean) {
    utf16_le += {character, '\0'};
    utf16_be += {'\0', character};
  }
  for (const std::string& text : {clean, utf16_le, utf16_be, std::string("node1:7000\r[::1]:7001\rfi_ns://Store"),
                                  std::string("\xef\xbb\xbf# caf\xc3\xa9\r\n\r\n  NODE1:7000\t# rack 1\r\n"
                                              "\xef\xbb\xbf[::1]:7001\xc2\xa0\r\n \r\nfi_ns://Store \r\n\r\n")}) {
    EXPECT_EQ(read(text), addresses) << printable(text);
  }
}

TEST_F(ContactFile, InvalidLineIsReportedByNumber) {
  EXPECT_THAT([&] { read("# servers\r\n\r\na:1\r\nb\r\n"); }, throws_setup_error("servers, line 4: "));
  EXPECT_THAT([&] { read("a:1 b:2\n"); }, throws_setup_error("line 1: "));
  EXPECT_THAT([&] { read("a:1\n0.0.0.0:2\n"); }, throws_setup_error("line 2: "));
  EXPECT_THAT([&] { read("a\x1b:1"); }, throws_setup_error("\\x1b"));
  EXPECT_THAT([&] { read("# nothing\n"); }, throws_setup_error("has no address"));
  EXPECT_THAT([&] { read_contact_file(directory); }, throws_setup_error("Is a directory"));
  EXPECT_THAT([&] { write_contact_file(file, {address("0.0.0.0", 1)}); }, throws_setup_error("one host and one port"));
  EXPECT_THAT([&] { write_contact_file(directory / "no" / "file", addresses); }, throws_setup_error("No such file"));
}

TEST_F(ContactFile, IsReplacedAtomically) {
  write_contact_file(file, {addresses[0]});
  std::ifstream reader(file);
  write_contact_file(file, addresses);
  EXPECT_EQ((std::ostringstream() << reader.rdbuf()).str(), "node1:7000\n");
  EXPECT_EQ(read_contact_file(file), addresses);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(directory), {}), 1);
}

TEST_F(ContactFile, WaitCompletesWhenFileIsNotEmpty) {
  const auto executor = context.get_executor();
  const auto pending_operation = async_wait_for_contact_file(executor, file, as_pending);
  const auto cancelled = async_wait_for_contact_file(executor, file, as_pending);
  std::ofstream(file).flush();
  EXPECT_THAT(wait(async_wait_for_contact_file(executor, file, with_timeout(10ms, as_pending))),
              Is(asio::error::timed_out));
  cancelled.cancel(asio::cancellation_type::total);
  EXPECT_THAT(wait(cancelled), Is(asio::error::operation_aborted));
  EXPECT_FALSE(pending_operation.is_done());
  write_contact_file(file, addresses);
  EXPECT_THAT(wait(pending_operation), Is(success));
}

}  // namespace
}  // namespace weft::test
