// Each end must send the recorded frames, and receives the recording instead of the other end's output.

#include <gtest/gtest.h>

#include "recording.hpp"
#include "rpc/protocol/frame_batch.hpp"
#include "stress/simulation/call_test_hosts.hpp"

namespace weft::simulation::calls {
namespace {

std::vector<std::byte> to_byte_vector(std::string_view text) { return {to_bytes(text).begin(), to_bytes(text).end()}; }

class CallVersion2 : public testing::Test {
 protected:
  CallVersion2() {
    server.session.send_welcome(server_id{1});
    deliver_to_server("hello");
    deliver_to_client("welcome");
  }
  ~CallVersion2() override { client.calls.close(); }

  void deliver_to_server(const std::string& name) {
    session.process_send_queue();
    ASSERT_FALSE(uplink.sent.empty()) << name;
    EXPECT_EQ(uplink.take_frame(), recorded.at(name)) << name;
    server.session.on_frame(make_frame(recorded.at(name)));
  }

  void deliver_to_client(const std::string& name) {
    server.session.process_send_queue();
    ASSERT_FALSE(downlink.sent.empty()) << name;
    EXPECT_EQ(downlink.take_frame(), recorded.at(name)) << name;
    session.on_frame(make_frame(recorded.at(name)));
  }

  const std::map<std::string, std::string> recorded = formats::read_recording(2, "rpc.hex");
  const time_point clock{duration(1)};
  test_call call;
  test_transfer handler_transfer;
  remote_memory memory;
  test_link uplink{memory};
  test_link downlink{memory};
  test_server server{clock, downlink, {}};
  test_client client{clock};
  client_session& session = client.attach(uplink);
};

TEST_F(CallVersion2, CallWithAttachmentsFails) {
  call.readable = to_byte_vector("in");
  call.writable.resize(8193);
  call.start(client.calls, false, "hi", std::chrono::seconds(1));
  deliver_to_server("call");
  server_call& served = *server.begin_next_call();
  EXPECT_EQ(served.request, "hi");
  EXPECT_EQ(served.deadline, clock + std::chrono::seconds(1));
  handler_transfer.start(served, transfer::opcode::put, 1, to_byte_vector("out"));
  deliver_to_client("put");
  served.set_reply(outcome::failure, encoded_bytes("no"), 404);
  deliver_to_client("failure");
  EXPECT_EQ(to_text(call.writable).substr(0, 3), "out");
  EXPECT_EQ(std::tie(call.result, call.failure_code, call.reply.bytes), std::tuple(status::call_failure, 404, "no"));
}

TEST_F(CallVersion2, CancelledCallIsReleased) {
  call.readable = to_byte_vector("in");
  call.writable.resize(8193);
  call.start(client.calls, false, "hi", std::chrono::seconds(1));
  deliver_to_server("call");
  server.begin_next_call();
  client.calls.cancel(call);
  deliver_to_server("cancel");
  EXPECT_FALSE(call.is_in_progress);
  deliver_to_client("released");
  EXPECT_EQ(call.result, status::aborted);
}

TEST_F(CallVersion2, MarksUnregisteredAttachment) {
  memory.can_register = false;
  call.readable.resize(8193);
  call.start(client.calls, false, "");
  deliver_to_server("unregistered-call");
  EXPECT_EQ(server.begin_next_call()->attachments.at(0).size, 8193U);
}

TEST_F(CallVersion2, AttachmentWithoutGrantIsDenied) {
  server.session.on_frame(make_frame(recorded.at("grantless-call")));
  handler_transfer.start(*server.begin_next_call(), transfer::opcode::get, 0, to_byte_vector("??"));
  EXPECT_EQ(handler_transfer.result, status::access_denied);
}

TEST_F(CallVersion2, PlainCallSucceeds) {
  call.start(client.calls, false, "hi");
  deliver_to_server("plain-call");
  server.begin_next_call()->set_reply(outcome::ok, encoded_bytes("ok"));
  deliver_to_client("success");
  EXPECT_EQ(std::tie(call.is_in_progress, call.result, call.reply.bytes), std::tuple(true, status::ok, "ok"));
}

TEST_F(CallVersion2, RejectsVersion1) {
  test_link call_link(memory);
  test_server other(clock, call_link, {});
  try {
    other.session.on_frame(make_frame(formats::read_recording(1, "rpc.hex").at("hello")));
    ADD_FAILURE() << "the hello of version 1 was accepted";
  } catch (const failure& cause) {
    EXPECT_EQ(cause.get_code(), status::version_mismatch);
  }
}

TEST_F(CallVersion2, StreamEndsAndServerShutsDown) {
  call.start(client.calls, true, "");
  deliver_to_server("open");
  server_call& served = *server.begin_next_call();
  served.open_stream();
  deliver_to_client("opened");
  handler_transfer.start(served, transfer::opcode::send, 0, to_byte_vector("v"));
  deliver_to_client("value");
  server.session.shut_down();
  deliver_to_client("closing");
  served.set_reply(outcome::ok);
  deliver_to_client("end");
  deliver_to_client("closed");

  std::array<client_op, 2> reads;
  for (client_op& read : reads) client.calls.read(*call.stream, read);
  EXPECT_EQ(reads[0].reply.bytes, "v");
  EXPECT_EQ(reads[1].result, status::eof);
  client.calls.release(*call.stream);
}

TEST_F(CallVersion2, ClientStreamWithMetadataFinishes) {
  call.sends_values = true;
  call.metadata = {{"k", "vv"}};
  call.start(client.calls, false, "");
  deliver_to_server("upload");
  server_call& served = *server.begin_next_call();
  EXPECT_EQ(find_metadata(served.metadata, "k"), "vv");
  served.open_stream();
  deliver_to_client("opened");

  std::array<stream_write, 3> writes;
  std::array<client_op, 3> reads;
  for (client_op& read : reads) served.read(read);
  writes[0].value = encoded_bytes("v");
  client.calls.write(*call.stream, writes[0]);
  deliver_to_server("value");
  // Together with the first value, this one uses half of the window.
  using detail::calls::get_credit_cost;
  writes[1].value = encoded_bytes(std::string(stream_window / 2 - get_credit_cost(1) - get_credit_cost(0), 'v'));
  client.calls.write(*call.stream, writes[1]);
  for (; !uplink.sent.empty(); session.process_send_queue()) server.session.on_frame(make_frame(uplink.take_frame()));
  deliver_to_client("credit");
  writes[2].kind = stream_write::opcode::finish;
  client.calls.write(*call.stream, writes[2]);
  deliver_to_server("finish");
  EXPECT_EQ(reads[0].reply.bytes, "v");
  EXPECT_EQ(reads[2].result, status::eof);
  served.set_reply(outcome::ok, encoded_bytes("ok"));
  deliver_to_client("success");
  EXPECT_EQ(writes[2].reply.bytes, "ok");
  client.calls.release(*call.stream);
}

TEST_F(CallVersion2, ExpiredCallIsCancelled) {
  call.start(client.calls, false, "hi");
  deliver_to_server("plain-call");
  const server_call& served = *server.begin_next_call();
  call.call->cancel(status::timed_out);
  deliver_to_server("expire");
  EXPECT_EQ(served.get_final_outcome(), outcome::expired);
}

TEST_F(CallVersion2, ReplyNamesKindOfMethod) {
  server.session.on_frame(make_frame(std::string(recorded.at("open")).replace(7, 1, "m")));
  server.session.process_send_queue();
  EXPECT_EQ(downlink.take_frame(), recorded.at("wrong-kind"));
}

TEST_F(CallVersion2, BatchHoldsFrames) {
  const std::vector<std::string> frames{recorded.at("plain-call"), recorded.at("cancel")};
  frame_batch batch;
  for (std::string frame : frames) batch.add_frame(std::array{std::as_writable_bytes(std::span(frame))}, frame.size());
  EXPECT_EQ(to_text(batch.get_message()), recorded.at("batch"));
  std::vector<std::string> unpacked;
  const auto add_frame = [&](const message_bytes& frame) {
    unpacked.emplace_back(to_text({frame.get(), frame.get_deleter().size}));
  };
  frame_batch::unpack_message(make_frame(recorded.at("batch")), add_frame);
  EXPECT_EQ(unpacked, frames);
  EXPECT_THROW(frame_batch::unpack_message(make_frame(recorded.at("batch").substr(0, 10)), add_frame), failure);
}

TEST_F(CallVersion2, LaterMinorVersionMayAppendFields) {
  test_link call_link(memory);
  test_server newer(clock, call_link, {});
  EXPECT_NO_THROW(newer.session.on_frame(make_frame(std::string(recorded.at("hello")).replace(6, 1, "\x09") + "more")));
}

}  // namespace
}  // namespace weft::simulation::calls
