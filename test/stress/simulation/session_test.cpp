// Individual session behaviours in virtual time: the packets that it sends, and its handling of invalid input.

#include <gtest/gtest.h>

#include "session_pair.hpp"

namespace weft::simulation {
namespace {

TEST(Hello, DecodeReportsErrorKind) {
  const auto get_decode_status = [](const std::string& data) {
    try {
      hello::decode(data);
      return status::ok;
    } catch (const failure& cause) {
      return cause.get_code();
    }
  };
  const std::string valid_hello = hello::from_options(framing::messages, {}).encode();
  EXPECT_EQ(get_decode_status(""), status::not_weft);
  EXPECT_EQ(get_decode_status("GET / HTTP/1.1"), status::not_weft);
  EXPECT_EQ(get_decode_status("weft\3"), status::version_mismatch);
  EXPECT_EQ(get_decode_status(valid_hello.substr(0, valid_hello.size() - 1)), status::malformed_frame);
  EXPECT_EQ(get_decode_status(std::string(valid_hello).replace(28, 2, "\1\0", 2)), status::malformed_frame)
      << "a packet of one byte";
  EXPECT_EQ(get_decode_status(std::string(valid_hello).replace(5, 1, "\7") + "more"), status::ok)
      << "a later minor version";
}

TEST(Session, PacksSmallMessagesOnlyWhileSendIsInFlight) {
  session_pair pair;
  std::vector<std::size_t> packets;
  pair.local.on_send = [&](const_segment packet) { packets.push_back(packet.size()); };
  std::deque<buffered_operation<transfer>> sends;
  for (int count = 0; count < 50; ++count) pair.local.protocol.send(sends.emplace_back(std::string(61, 'x')));
  EXPECT_EQ(packets, std::vector<std::size_t>{28 + 64}) << "the first message is posted inline";
  pair.run_for(10ms);
  EXPECT_EQ(packets, (std::vector<std::size_t>{28 + 64, 28 + 49 * 64}));
}

TEST(Session, ExactlyOneWindowCompletesWithoutReader) {
  session_pair pair;
  std::deque<buffered_operation<transfer>> sends;
  for (int count = 0; count < 17; ++count)
    pair.local.protocol.send(sends.emplace_back(std::string(session_pair::window / 16, 'x')));
  pair.run_for(1min);
  EXPECT_EQ(pair.completed.size(), 16U);
  EXPECT_FALSE(pair.local.ended) << "a slow reader does not time out";

  buffered_operation<receive_operation> receive(std::string(session_pair::window, '?'));
  pair.remote.protocol.receive(receive);
  pair.remote.protocol.take_result(receive);
  pair.run_for(10ms);
  EXPECT_TRUE(pair.completed.contains(&sends.back())) << "one receive returns the credit for one send";
}

constexpr session_pair::configuration large_window_config{.packet = 16U << 10U, .window = 512U << 10U};

TEST(Session, EnlargesPacketsOnlyOnDemand) {
  session_pair pair({1e9}, 1, large_window_config);
  std::size_t max_packet_length = 0;
  pair.local.on_send = [&](const_segment packet) { max_packet_length = std::max(max_packet_length, packet.size()); };
  pair.send_and_receive(1000);
  EXPECT_EQ(pair.links[0]->rails[1].get_receive_size(), large_window_config.packet);

  pair.send_and_receive(200'000);
  pair.send_and_receive(200'000);
  EXPECT_GT(max_packet_length, 200'000U);
  EXPECT_EQ(pair.links[0]->rails[0].get_receive_size(), large_window_config.packet)
      << "each direction has its own packet size";

  pair.run_for(250ms);
  EXPECT_EQ(pair.links[0]->rails[1].get_receive_size(), large_window_config.packet);
}

TEST(Session, OneLargeMessageMayOverdrawWindow) {
  session_pair pair({1e9}, 1, large_window_config);
  const auto send_three = [&](std::deque<buffered_operation<transfer>>& sends) {
    for (int count = 0; count < 3; ++count) pair.local.protocol.send(sends.emplace_back(std::string(300'000, 'x')));
    pair.run_for(1s);
    return std::ranges::count_if(sends, [&](auto& send) { return pair.completed.contains(&send); });
  };
  pair.send_and_receive(300'000);
  pair.run_for(10ms);
  std::deque<buffered_operation<transfer>> sends;
  EXPECT_EQ(send_three(sends), 2);
  EXPECT_FALSE(pair.remote.ended) << pair.remote.ended_text;
}

TEST(Session, StripesInProportionToRailThroughput) {
  for (const double slow_rate : {1e8, 2.5e7}) {
    session_pair pair({1e8, slow_rate});
    pair.enable_bulk_rails({1e8, slow_rate});
    pair.send_and_receive(8U << 20U);
    const std::size_t size = 32U << 20U;
    const std::chrono::duration<double> elapsed = pair.send_and_receive(size);
    EXPECT_GT(static_cast<double>(size) / elapsed.count(), 0.9 * (1e8 + slow_rate));
  }
}

constexpr session_pair::configuration nic_config{
    .packet = 8128, .window = 512U << 10U, .link_traits = {.pins_memory = true, .is_nic = true}};

TEST(Session, PostsExtraReceivesOnlyDuringPeerBacklog) {
  session_pair pair({1e9}, 1, nic_config);
  const simulated_rail& receiving = pair.links[0]->rails[1];
  pair.send_and_receive(4096);
  EXPECT_EQ(receiving.get_receive_count(), 4U);
  pair.send_and_receive(400'000);
  EXPECT_GT(receiving.get_receive_count(), 40U);
  pair.run_for(5min);
  EXPECT_EQ(receiving.get_receive_count(), 4U) << "heartbeats consume the extra receives";
}

TEST(Session, SendsCompleteWithoutReceiveCreditAndArriveLater) {
  session_pair pair({1e9}, 1, nic_config);
  std::size_t packets = 0;
  pair.local.on_send = [&](const_segment /*packet*/) { ++packets; };
  pair.links[0]->stall(5s);
  std::deque<buffered_operation<transfer>> sends;
  for (int count = 0; count < 100; ++count) pair.local.protocol.send(sends.emplace_back(std::string(4096, 'x')));
  pair.run_for(4s);
  EXPECT_EQ(pair.completed.size(), 100U);
  EXPECT_EQ(packets, 3U) << "the last credit is kept for returning credit";
  pair.run_for(2s);
  EXPECT_EQ(pair.remote.protocol.available(), 100U * 4096);
}

TEST(Session, ReceiveCreditExchangeQuiesces) {
  session_pair pair({1e9}, 1, nic_config);
  pair.send_and_receive(100'000);
  pair.run_for(10ms);
  std::size_t packets = 0;
  pair.local.on_send = pair.remote.on_send = [&](const_segment /*packet*/) { ++packets; };
  pair.run_for(10s);
  EXPECT_LE(packets, 12U) << "heartbeats, and at most one announcement for two of them";
}

TEST(Session, ClosesOnReceiveCreditViolation) {
  session_pair pair({1e9}, 1, nic_config);
  pair.inject_packet(encode_frame(packet_header{}) + encode_frame(receive_credit{.posted = 3}));
  EXPECT_EQ(pair.local.ended, status::malformed_frame) << "the posted count decreases";

  // This side exhausts its own credit, and so cannot announce the receives that it posts.
  session_pair overrun_pair({1e9}, 1, nic_config);
  for (int count = 0; count < 20; ++count)
    overrun_pair.inject_packet(encode_frame(packet_header{}) + encode_frame(receive_credit{.posted = 4}));
  EXPECT_EQ(overrun_pair.local.ended, status::credit_overrun);
}

TEST(Session, PipelinesRendezvousMessages) {
  session_pair pair({1e12});
  pair.enable_bulk_rails({1e12});
  pair.send_and_receive(10'000);
  duration sequential_time{};
  for (int count = 0; count < 8; ++count) sequential_time += pair.send_and_receive(10'000);

  std::deque<buffered_operation<transfer>> sends;
  std::deque<buffered_operation<receive_operation>> receives;
  const time_point start = pair.event_loop.now();
  for (char letter = 'a'; letter < 'i'; ++letter) {
    pair.local.protocol.send(sends.emplace_back(std::string(10'000, letter)));
    pair.remote.protocol.receive(receives.emplace_back(std::string(10'000, '?')));
  }
  for (std::size_t index = 0; index < sends.size(); ++index) {
    pair.wait_for_completion(receives[index]);
    pair.remote.protocol.take_result(receives[index]);
    EXPECT_TRUE(receives[index].data == sends[index].data);
  }
  pair.wait_for_completion(sends.back());
  EXPECT_LT(3 * (pair.event_loop.now() - start), sequential_time);
}

TEST(Session, ClosesOnProtocolViolation) {
  using namespace frame;
  const std::string first = encode_header({1, 0, 0});
  const std::string push = encode_frame(rendezvous_push{rendezvous_id{1}, 5000});
  const std::string request = encode_frame(rendezvous_request{rendezvous_id{1}, 5000});
  std::string empty_messages;
  for (std::size_t count = 0; count <= session_pair::window / 8; ++count) empty_messages += encode_frame(message{});
  std::string excess_requests;
  for (int count = 0; count < 17; ++count) excess_requests += request;
  std::string requests;
  for (int count = 0; count < 600; ++count) requests += encode_frame(lookup{grant_id{7}, rail_id{8}});

  const std::vector<std::tuple<std::vector<std::string>, status, std::string>> cases{
      {{first.substr(0, 27)}, status::malformed_frame, "ends inside"},
      {{encode_header({2, 0, 0})}, status::malformed_frame, "sequence 2 does not match expected 1"},
      {{first, first}, status::malformed_frame, "sequence 1 does not match expected 2"},
      {{encode_header({0, 5, 0})}, status::malformed_frame, "exceeds last sent sequence"},
      {{encode_header({0, 0, 5})}, status::malformed_frame, "exceeds used credit"},
      {{encode_header({}) + encode_frame(fin{})}, status::malformed_frame, "heartbeat"},
      {{first + "\xee"}, status::malformed_frame, "unknown type 238"},
      {{first + encode_frame(message{10}, 9)}, status::malformed_frame, "past the end"},
      {{first + encode_frame(message{4097}, 4097)}, status::credit_overrun, "credit"},
      {{first + empty_messages}, status::credit_overrun, "credit"},
      {{first + encode_frame(fin{}) + encode_frame(message{})}, status::malformed_frame, "follows fin"},
      {{first + encode_frame(part{1}, 1) + encode_frame(fin{})}, status::malformed_frame, "interrupts a message"},
      {{first + encode_frame(bye{})}, status::malformed_frame, "bye precedes fin"},
      {{first + encode_frame(rendezvous_request{rendezvous_id{1}, session_pair::max_message_size + 1})},
       status::malformed_frame,
       "max_message_size"},
      {{first + encode_frame(rendezvous_request{rendezvous_id{1}, 5000, rail_id{8}})},
       status::malformed_frame,
       "key for main rail 8"},
      {{first + request + encode_frame(message{})}, status::malformed_frame, "overtakes"},
      {{first + excess_requests}, status::malformed_frame, "rendezvous count exceeds limit 16"},
      {{first + encode_frame(rendezvous_data{1}, 1)}, status::malformed_frame, "not part of a pushed message"},
      {{first + encode_frame(long_part{9, 1}, 8)}, status::malformed_frame, "past the end of the packet"},
      {{first + encode_frame(rendezvous_push{rendezvous_id{1}, 4096})}, status::malformed_frame, "fits receive_window"},
      {{first + encode_frame(rendezvous_push{rendezvous_id{1}, max_pushed_size + 1})},
       status::malformed_frame,
       "exceeds limit 4194304"},
      {{first + push + encode_frame(rendezvous_data{4097}, 4097)}, status::credit_overrun, "4097 unread and unclaimed"},
      {{first + push + request}, status::malformed_frame, "interrupts pushed message 1"},
      {{first + encode_frame(key{})}, status::malformed_frame, "matches no lookup"},
      {{first + encode_frame(result{})}, status::malformed_frame, "no atomic"},
      {{first + encode_frame(revoked{})}, status::malformed_frame, "matches no revoke frame"},
      {{first + encode_frame(rail_bytes{rail_id{8}, 1})},
       status::malformed_frame,
       "exceeds the largest announced size"},
      {{first + encode_frame(close_rail{rail_id{8}})}, status::malformed_frame, "has only one"},
      {{first + encode_frame(packet_size{8191})}, status::malformed_frame, "outside the range 8192 to 8192"},
      {{first + encode_frame(packet_size{8193})}, status::malformed_frame, "outside the range 8192 to 8192"},
      {{first + encode_frame(copied_access{2, 0})}, status::malformed_frame, "address kind 2 is unknown"},
      {{first + encode_frame(copied_access{0, 2}) + std::string("\3\0", 2)},
       status::malformed_frame,
       "matches no request"},
      {{first + encode_frame(rendezvous_commit{})}, status::malformed_frame, "not claimed"},
      {{first + encode_frame(bulk_rail{rail_id{8}, bulk_rail::event_type::request})},
       status::malformed_frame,
       "invalid in this direction"},
      {{first + encode_frame(bulk_rail{rail_id{8}, bulk_rail::event_type::reclaimed})},
       status::malformed_frame,
       "main rail"},
      {{first + encode_frame(rail_closed{})}, status::malformed_frame, "no matching close_rail"},
      {{first + requests, encode_header({2, 0, 0}) + requests}, status::credit_overrun, "pending response count"},
  };
  for (const auto& [packets, cause, expected_text] : cases) {
    session_pair pair;
    for (const std::string& packet : packets) pair.inject_packet(packet);
    EXPECT_EQ(pair.local.ended, cause) << expected_text;
    EXPECT_NE(pair.local.ended_text.find(expected_text), std::string::npos)
        << pair.local.ended_text << " lacks " << expected_text;
  }
}

// The first message makes the session steady, so the second one meets the checks of the short path.
TEST(Session, SteadySessionClosesOnProtocolViolation) {
  const auto encode_packet = [](packet_header header, std::uint16_t posted, std::uint16_t size) {
    return encode_frame(header) + encode_frame(receive_credit{.posted = posted}) +
           encode_frame(frame::message{size}, size);
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {encode_packet({2, 0, 0}, 5, 1), ""},
      {encode_packet({3, 0, 0}, 5, 1), "sequence 3 does not match expected 2"},
      {encode_packet({0, 0, 0}, 5, 1), "a heartbeat carries frames"},
      {encode_packet({2, 2, 0}, 5, 1), "acknowledged sequence 2 exceeds last sent sequence 1"},
      {encode_packet({2, 1, 9}, 5, 1), "returned credit 9 exceeds used credit 8"},
      {encode_packet({2, 0, 0}, 3, 1), "posted receive count 3 is below the previous 4"},
      {encode_packet({2, 0, 0}, 5000, 1), "grants more than 4096 receives"},
      {encode_packet({2, 0, 0}, 5, session_pair::window + 1), "4097 unread bytes exceed receive_window 4096"},
  };
  for (const auto& [packet, expected_text] : cases) {
    session_pair pair({1e9}, 1, {8192, session_pair::window, {.is_nic = true}});
    buffered_operation<transfer> reply("reply");
    buffered_operation<receive_operation> first("?");
    buffered_operation<receive_operation> second(std::string(8192, '?'));
    pair.local.protocol.receive(first);
    pair.inject_packet(encode_packet({1, 0, 0}, 4, 1));
    pair.local.protocol.take_result(first);
    pair.local.protocol.send(reply);
    pair.local.protocol.receive(second);
    pair.inject_packet(packet);
    pair.local.protocol.take_result(second);
    EXPECT_EQ(second.transferred, expected_text.empty() ? 1U : 0U) << expected_text;
    EXPECT_EQ(pair.local.ended.has_value(), !expected_text.empty()) << expected_text;
    EXPECT_TRUE(pair.local.ended_text.contains(expected_text)) << pair.local.ended_text << " lacks " << expected_text;
  }
}

TEST(Session, RejectsKeyReplyForMainRail) {
  session_pair pair;
  pair.links[0]->stall(5h);
  buffered_operation<receive_operation> receive(std::string(5000, '?'));
  pair.local.protocol.receive(receive);
  pair.inject_packet(encode_header({1}) + encode_frame(frame::rendezvous_request{rendezvous_id{1}, 5000}));
  pair.run_for(1100ms);  // The pull stops waiting for a bulk rail.
  pair.inject_packet(encode_header({2}) + encode_frame(frame::key_reply{key_request_id{1}, 0, {}}));
  EXPECT_EQ(pair.local.ended, status::malformed_frame);
  EXPECT_TRUE(pair.local.ended_text.contains("key for main rail")) << pair.local.ended_text;
}

TEST(Session, RejectsClaimThatSkipsMessage) {
  session_pair pair;
  buffered_operation<transfer> first(std::string(5000, 'a'));
  buffered_operation<transfer> second(std::string(5000, 'b'));
  pair.local.protocol.send(first);
  pair.local.protocol.send(second);
  pair.inject_packet(encode_header({1}) + encode_frame(frame::rendezvous_claim{rendezvous_id{2}}));
  EXPECT_EQ(pair.local.ended, status::malformed_frame);
  EXPECT_TRUE(pair.local.ended_text.contains("out of order")) << pair.local.ended_text;
}

TEST(Session, RejectsClosedResultForFramedAccess) {
  session_pair pair;
  pair.links[0]->stall(5h);
  buffered_operation<remote_transfer> put(std::string(8, 'x'));
  put.kind = transfer::opcode::put;
  pair.local.protocol.access(put);  // Without a grant, the ticket is raw.
  pair.inject_packet(encode_header({1}) + encode_frame(frame::copied_access{1, 2}) + "\3\2");
  EXPECT_EQ(pair.local.ended, status::malformed_frame);
  EXPECT_TRUE(pair.local.ended_text.contains("result 2 is invalid")) << pair.local.ended_text;
}

TEST(Session, BoundsPendingResponses) {
  using namespace frame;
  const auto flood = [](session_pair& pair, const std::string& frames) {
    for (std::uint64_t sequence = 1; sequence <= 2000; ++sequence)
      pair.inject_packet(encode_header({sequence}) + frames);
  };
  const std::string cancel_frame = encode_frame(rendezvous_cancel{rendezvous_id{1}});
  const std::string exposed_request = encode_frame(rendezvous_request{rendezvous_id{1}, 5000, make_bulk_id(1, 0)});
  for (const std::string& frames : {encode_frame(frame::revoke{grant_id{1}}), exposed_request + cancel_frame}) {
    session_pair pair;
    flood(pair, frames);
    EXPECT_EQ(pair.local.ended, status::credit_overrun);
  }

  // A valid peer may cancel this often, since it expects no response.
  session_pair pair;
  pair.local.on_send = [](const_segment packet) { EXPECT_EQ(packet.size(), header_size) << "only heartbeats"; };
  flood(pair, encode_frame(rendezvous_request{rendezvous_id{1}, 5000}) + cancel_frame);
  EXPECT_FALSE(pair.local.ended);
}

TEST(Session, CompletesEveryOperationOnRandomInput) {
  for (std::uint64_t seed = 1; seed <= 5000; ++seed) {
    session_pair pair({1e9, 1e9}, seed);
    // Stall the remote end, so that nothing checks the keys in the random frames.
    for (const auto& rail : pair.links) rail->stall(5h);
    buffered_operation<transfer> send(std::string(20'000, 'x'));
    buffered_operation<receive_operation> receive(std::string(100, '?'));
    buffered_operation<remote_transfer> put(std::string(100, 'x'));
    put.kind = transfer::opcode::put;
    put.target.grant = grant_id{1};
    pair.local.protocol.send(send);
    pair.local.protocol.receive(receive);
    pair.local.protocol.access(put);

    for (std::uint64_t sequence = 1; sequence < 30 && !pair.local.ended; ++sequence) {
      // Mostly zeros and small numbers, so that ids and sizes are often valid.
      std::string random_frames(1, static_cast<char>(1 + pair.event_loop.random_below(30)));
      for (std::size_t size = pair.event_loop.random_log_uniform(48); size > 0; --size) {
        random_frames += static_cast<char>(pair.event_loop.one_in(5) ? pair.event_loop.random_log_uniform(255) : 0);
      }
      pair.inject_packet(encode_header({sequence, 0, 0}) + random_frames);
    }
    pair.local.protocol.close();
    for (operation* op : std::initializer_list<operation*>{&send, &receive, &put})
      ASSERT_NO_THROW(pair.wait_for_completion(*op)) << seed;
  }
}

}  // namespace
}  // namespace weft::simulation
