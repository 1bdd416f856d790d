#include <gmock/gmock.h>

#include "recording.hpp"
#include "stress/simulation/session_pair.hpp"

namespace weft::simulation {
namespace {

TEST(ChannelVersion1, EveryHelloCausesVersionMismatch) {
  const auto recorded = formats::read_recording(1, "channel-hello.hex");
  ASSERT_FALSE(recorded.empty());
  for (const auto& [name, data] : recorded) {
    EXPECT_THAT([&] { hello::decode(data); },
                testing::Throws<failure>(
                    testing::AllOf(testing::Property(&failure::get_code, status::version_mismatch),
                                   testing::Property(&failure::what, testing::HasSubstr("the peer uses version 1")),
                                   testing::Property(&failure::what, testing::HasSubstr("this side uses version 2")))))
        << name;
  }
}

class ChannelVersion2 : public testing::Test {
 protected:
  template <class Frame>
  void expect_recorded(const std::string& name, const Frame& frame_fields) {
    EXPECT_EQ(encode_frame(frame_fields), recorded.at(name)) << name;
    byte_reader in(to_bytes(recorded.at(name)).subspan(1));
    EXPECT_EQ(encode_frame(frame::read<Frame>(in)), recorded.at(name)) << name;
  }

  static constexpr session_pair::configuration nic_config{
      .packet = 8192, .window = session_pair::window, .link_traits = {.is_nic = true}};
  const std::map<std::string, std::string> recorded = formats::read_recording(2, "channel.hex");
};

TEST_F(ChannelVersion2, Handshake) {
  const hello request{.channel = 0x0102030405060708,
                      .secret = 0x1112131415161718,
                      .rail = make_rail_id(1, 0),
                      .packet_size = 8128,
                      .window = 1U << 19U,
                      .max_message_size = 1U << 30U,
                      .peer_timeout_ms = 10'000,
                      .rail_timeout_ms = 1000,
                      .receive_count = 4};
  const hello multi_rail_request{.type = hello::hello_type::multi_rail,
                                 .channel = 0x0102030405060708,
                                 .secret = 0x1112131415161718,
                                 .rail = make_rail_id(1, 1),
                                 .packet_size = 65'472,
                                 .window = 1U << 18U,
                                 .max_message_size = 1U << 30U,
                                 .peer_timeout_ms = 10'000,
                                 .rail_timeout_ms = 1000};
  const hello acceptance{.kind = framing::bytes,
                         .type = hello::hello_type::accepted,
                         .channel = 0x2122232425262728,
                         .rail = make_rail_id(1, 1),
                         .packet_size = 8128,
                         .window = 4096,
                         .max_message_size = 65'536,
                         .rail_timeout_ms = 20};
  for (const auto& [name, local_hello] :
       {std::pair("request", request), std::pair("multi-rail-request", multi_rail_request),
        std::pair("acceptance", acceptance)}) {
    EXPECT_EQ(local_hello.encode(), recorded.at(name));
    EXPECT_EQ(hello::decode(recorded.at(name)).encode(), local_hello.encode());
    EXPECT_LE(local_hello.encode().size(), 55U) << "the private data limit of verbs";
  }
}

TEST_F(ChannelVersion2, SendsMessageAndAcceptsAcknowledgement) {
  session_pair writer({1e9}, 1, nic_config);
  std::string packet;
  writer.local.on_send = [&](const_segment bytes) { packet = to_text(bytes); };
  buffered_operation<transfer> send("hi");
  writer.local.protocol.send(send);
  EXPECT_EQ(packet, recorded.at("packet"));
  EXPECT_TRUE(writer.local.has_pending_work);
  writer.inject_packet(recorded.at("heartbeat"));
  EXPECT_FALSE(writer.local.has_pending_work);
  EXPECT_FALSE(writer.local.ended);
  EXPECT_EQ(encode_frame(packet_header{.acknowledged = 1, .consumed = 8}) + encode_frame(receive_credit{.posted = 5}),
            recorded.at("heartbeat"));
}

TEST_F(ChannelVersion2, ReceivesMessage) {
  session_pair reader({1e9}, 1, nic_config);
  buffered_operation<receive_operation> receive("??");
  reader.inject_packet(recorded.at("packet"));
  reader.local.protocol.receive(receive);
  reader.local.protocol.take_result(receive);
  EXPECT_EQ(receive.data, "hi");
}

TEST_F(ChannelVersion2, Frames) {
  const rail_id rail{9};
  using namespace frame;
  expect_recorded("part", part{258});
  expect_recorded("credit-request", credit_request{});
  expect_recorded("rendezvous-request", rendezvous_request{rendezvous_id{1}, 2, rail, {3, 4}});
  expect_recorded("rendezvous-cancel", rendezvous_cancel{rendezvous_id{1}});
  expect_recorded("rendezvous-done", rendezvous_done{rendezvous_id{2}, 1});
  expect_recorded("key-request", key_request{key_request_id{1}, rendezvous_id{2}, rail, 3, 4});
  expect_recorded("key-reply", frame::key_reply{key_request_id{1}, 2, {3, 4}});
  expect_recorded("inline-data", inline_data{key_request_id{1}, 2});
  expect_recorded("key-release", key_release{key_request_id{3}});
  expect_recorded("rail-bytes", rail_bytes{rail, 1});
  expect_recorded("lookup", lookup{grant_id{2}, rail});
  expect_recorded("key", key{grant_id{1}, rail, frame::result_code::no_memory, remote_access::write, 2, {3, 4}});
  expect_recorded("atomic", frame::atomic{grant_id{1}, 2, 1, 3, 4});
  expect_recorded("result", result{frame::result_code::denied, 2});
  expect_recorded("revoke", frame::revoke{grant_id{1}});
  expect_recorded("revoked", revoked{grant_id{2}});
  expect_recorded("close-rail", close_rail{rail});
  expect_recorded("rail-closed", rail_closed{});
  expect_recorded("port", frame::port{1});
  expect_recorded("fin", fin{});
  expect_recorded("bye", bye{});
  expect_recorded("packet-size", packet_size{1U << 16U});
  expect_recorded("flush-key", flush_key{rail, result_code::ok, {3, 4}});
}

TEST_F(ChannelVersion2, BulkRailFrames) {
  using namespace frame;
  const rail_id rail = make_bulk_id(1, 1);
  expect_recorded("invitation", bulk_rail{rail_id{9}, bulk_rail::event_type::invitation, 258});
  expect_recorded("reclaimed", bulk_rail{rail, bulk_rail::event_type::reclaimed});
  expect_recorded("transient-key",
                  transient_key{{grant_id{1}, rail, result_code::ok, remote_access::write, 2, {3, 4}}});
  expect_recorded("grant-release", grant_release{grant_id{2}});
  expect_recorded("copied-access", copied_access{1, 2});
  expect_recorded("rendezvous-claim", rendezvous_claim{rendezvous_id{1}});
  expect_recorded("rendezvous-commit", rendezvous_commit{rendezvous_id{1}});
  expect_recorded("rendezvous-abort", rendezvous_abort{rendezvous_id{1}});
}

TEST_F(ChannelVersion2, LongPayloadFrames) {
  using namespace frame;
  expect_recorded("long-part", long_part{1U << 16U, 1});
  expect_recorded("rendezvous-push", rendezvous_push{rendezvous_id{1}, 2});
  expect_recorded("rendezvous-data", rendezvous_data{1U << 16U});
}

TEST_F(ChannelVersion2, NotificationFrames) {
  using namespace frame;
  expect_recorded("notification-request", notification_request{grant_id{1}});
  expect_recorded("notification-reply", notification_reply{{grant_id{1}, result_code::ok, 128}});
  expect_recorded("notification-credit", notification_credit{grant_id{1}, result_code::denied, 0});
  expect_recorded("notification", notification{grant_id{1}, 2});
}

TEST_F(ChannelVersion2, DeviceFrame) { expect_recorded("device", frame::device{90}); }

TEST_F(ChannelVersion2, AppliesPackedPut) {
  session_pair pair;
  std::string memory = "........";
  ASSERT_EQ(pair.remote.expose(std::as_writable_bytes(std::span(memory))), grant_id{1});
  simulated_link rail(pair.event_loop, make_bulk_id(1, 0), {&pair.local, &pair.remote}, 1e9);
  rail.connect();
  pair.run_for(10ms);
  rail.rails[1].receive(to_bytes(recorded.at("packed-put")));
  EXPECT_EQ(memory, ".c...ab.");
}

}  // namespace
}  // namespace weft::simulation
