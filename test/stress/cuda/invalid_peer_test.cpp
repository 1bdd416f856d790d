// `device` frames from a peer that exceeds its grant or violates the protocol.

#include <array>
#include <limits>
#include <list>
#include <string>
#include <utility>
#include <vector>

#include "channel/device/messages.hpp"
#include "features/channel/raw_packets.hpp"
#include "stress/cuda/gpu.hpp"

namespace weft::test {
namespace {

namespace device_protocol = detail::device;
using device_message = device_protocol::message_type;

std::string make_device_frame(device_protocol::message_header header,
                              std::vector<device_protocol::range_entry> ranges = {}) {
  const std::size_t size =
      device_protocol::message_header::encoded_size + ranges.size() * device_protocol::range_entry::encoded_size;
  std::vector<std::byte> bytes(protocol::frame::device::overhead + size);
  detail::byte_writer out(bytes.data());
  out(protocol::frame::type::device, static_cast<std::uint16_t>(size));
  header.fields(out);
  for (auto& range : ranges) range.fields(out);
  return std::string(detail::to_text(out.get_written()));
}

class CudaInvalidPeer : public cuda_fixture {
 protected:
  void SetUp() override {
    if (uses_link_transport() || uses_encryption()) GTEST_SKIP() << "the peer is a plain msg_endpoint";
  }

  /// Sends one packet from a new raw client, and returns the channel that receives it.
  channel inject_frames(const std::string& frames) {
    msg_endpoint& raw_client = raw_clients.emplace_back(fabric);
    const std::string hello = make_client_hello().encode();
    EXPECT_THAT(wait(raw_client.async_connect(listener.local_address(), asio::buffer(hello), as_pending)), Is(success));
    channel target = wait_for_result(listener.async_accept(as_pending));
    const std::string packet = make_packet(1, frames);
    wait(raw_client.async_send(asio::buffer(packet), as_pending));
    return target;
  }

  std::string make_request(device_message type, const grant& target, std::vector<device_protocol::range_entry> ranges) {
    return make_device_frame(
        {.type = type, .id = ++last_request_id, .grant = detail::access::value(target.ticket()).range.grant},
        std::move(ranges));
  }

  static constexpr std::uint32_t grant_size = 64;

  const test_memory memory{fabric, memory_kind::device, pattern};
  channel_listener listener{fabric, reserve_address()};
  connected_pair<channel> issuer = make_channel_pair();
  const grant writable = issuer.server.expose(memory.get_buffer(grant_size), remote_access::write);
  const std::string open_window = make_device_frame({.type = device_message::open_window});
  std::list<msg_endpoint> raw_clients;
  std::uint64_t last_request_id = 0;
};

TEST_F(CudaInvalidPeer, RequestOutsideGrantOrWindowWritesNothing) {
  constexpr auto max_offset = std::numeric_limits<std::uint64_t>::max();
  constexpr auto write = device_message::write_from_window;
  const grant readable = issuer.server.expose(memory.get_buffer(grant_size), remote_access::read);
  std::string frames = open_window + make_request(write, readable, {{0, 0, grant_size}}) +
                       make_request(device_message::write_from_handle, writable, {{0, 0, grant_size}}) +
                       make_request(device_message::clear, readable, {{0, 0, grant_size}}) +
                       make_request(device_message::clear, writable, {{0, 0, grant_size}}) +
                       make_device_frame({.type = device_message::close_handle, .id = 1}) +
                       make_device_frame({.type = device_message::handle_closed});
  for (const device_protocol::range_entry invalid_range : {device_protocol::range_entry{1, 0, grant_size},
                                                           {max_offset, 0, 2},
                                                           {0, device_protocol::host_window_size - 1, grant_size},
                                                           {0, max_offset, grant_size}}) {
    frames += make_request(write, writable, {{8, 0, 8}, invalid_range});
  }
  // Requests are copied in order, so this valid one is last. A new window holds zeros.
  ASSERT_NE(pattern.substr(0, 4), std::string(4, '\0'));
  const channel target = inject_frames(frames + make_request(write, writable, {{0, 0, 4}}));
  run_until([&] { return (run_for(1ms), memory.read(4) == std::string(4, '\0')); });
  EXPECT_TRUE(memory.read().substr(4) == pattern.substr(4));
}

TEST_F(CudaInvalidPeer, MalformedRequestFailsOnlyItsChannel) {
  const std::string write = make_request(device_message::write_from_window, writable, {{0, 0, 1}});
  const std::vector<std::pair<std::string, const char*>> cases{
      {make_device_frame({.type = device_message{99}}), "device message type 99"},
      {make_device_frame({.type = device_message::reply, .id = 7}), "device reply 7 matches no request"},
      {make_device_frame({.type = device_message::release, .id = 7}), "has borrowed no grant"},
      {write, "none is open"},
      {open_window + make_device_frame({.type = device_message::close_windows}) + open_window + open_window,
       "precedes the reply"},
      {open_window + write + write, "is repeated"},
      {open_window + write + make_device_frame({.type = device_message::close_windows}), "interrupts 1 requests"},
      {open_window + make_request(device_message::write_from_window, writable, {{0, 0, 0}}), "has an empty range"},
      {make_request(device_message::flush, writable, {{0, 0, 1}}), "has 1 ranges"}};
  for (const auto& [frames, expected_text] : cases) {
    channel target = inject_frames(frames);
    EXPECT_THAT(get_receive_error(target), Is(error::malformed_frame));
    EXPECT_THAT(target.error_text(), testing::HasSubstr(expected_text));
  }
  EXPECT_TRUE(memory.read() == pattern);
  wait_for_result(issuer.client.async_put(asio::buffer("x", 1), writable.ticket(), 0, as_pending));
  EXPECT_EQ(memory.read(1), "x");
}

TEST_F(CudaInvalidPeer, InvalidWindowSizeFailsTheChannel) {
  channel initiator = inject_frames({});
  const std::array<asio::const_buffer, 2> buffers{memory.get_buffer(1), asio::buffer(pattern, 1)};  // No NIC path.
  const auto put = initiator.async_put(buffers, writable.ticket(), 0, as_pending);
  run_until([&] { return (run_for(1ms), log_contains("are staged")); });
  const std::string reply = make_packet(
      2, make_device_frame({.type = device_message::reply, .id = 1, .grant = detail::grant_id{2}, .offset = 7}));
  wait(raw_clients.back().async_send(asio::buffer(reply), as_pending));
  EXPECT_THAT(wait(put), Is(error::malformed_frame));
  EXPECT_THAT(initiator.error_text(), testing::HasSubstr("window size 7"));
}

}  // namespace
}  // namespace weft::test
