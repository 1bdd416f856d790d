#include <gtest/gtest.h>

#include "channel/protocol/hello.hpp"
#include "formats/recording.hpp"
#include "transport/rdm_rail/wire.hpp"

namespace weft::detail::rdm {
namespace {

class RdmRailVersion2 : public testing::Test {
 protected:
  const std::map<std::string, std::string> recorded = formats::read_recording(2, "channel-rdm.hex");
  const rail_token token{0x0102030405060708};
};

TEST_F(RdmRailVersion2, Hello) {
  const auto request = protocol::hello::decode(recorded.at("hello"));
  EXPECT_EQ(request.upgrade, protocol::hello::transport_upgrade::rdm);
  EXPECT_EQ(request.rdm_provider, "psm3");
  EXPECT_EQ(request.encode(), recorded.at("hello"));
}

TEST_F(RdmRailVersion2, ControlMessages) {
  const control_message request{
      control_message::type::request, rail_number{2}, token, 0x11121314, 0x2122232425262728, "fi_psm3://00ff"};
  EXPECT_EQ(to_text(request.encode()->get_bytes()), recorded.at("request"));
  EXPECT_EQ(to_text(control_message::decode(to_bytes(recorded.at("request"))).encode()->get_bytes()),
            recorded.at("request"));
  EXPECT_EQ(to_text(control_message{control_message::type::doorbell}.encode()->get_bytes()), recorded.at("doorbell"));
}

TEST_F(RdmRailVersion2, Trailer) {
  const packet_ptr message = packet_ptr::allocate_on_heap(2 + trailer::size);
  message->size = 2;
  std::ranges::copy(to_bytes("hi"), message->data);
  trailer{token, 9, trailer::type::packet}.write_after(*message);
  EXPECT_EQ(to_text({message->data, 2 + trailer::size}), recorded.at("message"));
  EXPECT_EQ(rail_packet_size, 16'240U);
  EXPECT_EQ(long_message_size, 63'984U);
}

}  // namespace
}  // namespace weft::detail::rdm
