// Tickets, addresses and contact files: version 1, later versions, and their limits.

#include <weft/detail/core/contact_core.hpp>
#include <weft/detail/core/ticket_fields.hpp>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <unistd.h>

#include <fstream>

#include "recording.hpp"

namespace weft::formats {
namespace {

using namespace detail;

auto throws_with_text(const std::string& expected_text) {
  return testing::ThrowsMessage<failure>(testing::HasSubstr(expected_text));
}

class Text : public testing::Test {
 protected:
  ~Text() override { std::filesystem::remove(file); }

  std::vector<location> parse_contacts(std::string_view text) const {
    std::ofstream(file, std::ios::binary) << text;
    return read_contacts(file);
  }

  const std::filesystem::path file = testing::TempDir() + "weft-formats-" + std::to_string(::getpid());
  const std::vector<location> contacts{
      {"10.0.0.1", 7000}, {"fd00::2", 7001}, {"fe80::1%eth0", 65'535}, {"node-7.example", 1}, {"fi_ns://Store"}};
};

using TextVersion1 = Text;

TEST_F(TextVersion1, Ticket) {
  const ticket_fields ticket{{"10.0.0.1", 80}, {incarnation{1}, grant_id{2}, {3, 4}, 5, 6, remote_access::write, 7}};
  const std::string recorded = read_file(get_recording_path(1, "ticket.txt"));
  EXPECT_EQ(ticket.to_string() + '\n', recorded);
  EXPECT_EQ(ticket_fields::parse(recorded), ticket);
}

TEST_F(TextVersion1, Addresses) {
  std::ifstream lines(get_recording_path(1, "contacts.txt"));
  for (const location& address : contacts) {
    std::string recorded;
    lines >> recorded;
    EXPECT_EQ(address.to_string(), recorded);
    EXPECT_EQ(location::parse(recorded), address);
  }
}

TEST_F(TextVersion1, ContactFile) {
  write_contacts(file, contacts);
  EXPECT_EQ(read_file(file), read_file(get_recording_path(1, "contacts.txt")));
  EXPECT_EQ(read_contacts(get_recording_path(1, "contacts.txt")), contacts);
  EXPECT_EQ(read_contacts(get_recording_path(1, "contacts-by-hand.txt")), contacts);
}

TEST_F(Text, RejectsLaterVersion) {
  const std::string expected_text = "format version \"2\" is not supported; this weft reads version 1";
  EXPECT_THAT([] { ticket_fields::parse("weft2.anything"); }, throws_with_text(expected_text));
  EXPECT_THAT([] { location::parse("weft2://anything at all"); }, throws_with_text(expected_text));
  EXPECT_THAT([&] { parse_contacts("# new\nweft-contacts 2\nnode1:7000\n"); }, throws_with_text(expected_text));
  EXPECT_THAT([&] { parse_contacts("weft2://anything\n"); }, throws_with_text(expected_text));
  EXPECT_THAT(parse_contacts("weft-contacts:1\nweft2:2\n"), testing::SizeIs(2)) << "both lines are host addresses";
}

TEST_F(Text, RejectsInputAboveSizeLimit) {
  EXPECT_THAT([] { ticket_fields::parse("weft1." + std::string(507, 'A')); }, throws_with_text("longer than 512"));
  EXPECT_THAT([] { location::parse("fi_ns://" + std::string(246, 'a')); }, throws_with_text("longer than 253"));
  EXPECT_THAT([] { read_contacts("/dev/zero"); }, throws_with_text("larger than 16 MiB"));
}

// Its text form, which adds brackets, would exceed the parser's limit.
TEST_F(Text, RejectsAddressWithOverlongZone) {
  EXPECT_THAT([] { location::make("::1%" + std::string(249, 'a'), 1); }, throws_with_text("interface name"));
  const location max_zone_address = location::make("::1%" + std::string(15, 'a'), 1);
  EXPECT_EQ(location::parse(max_zone_address.to_string()), max_zone_address);
}

// Parsing must be linear in the number of spaces; a quadratic parser takes hours.
TEST_F(Text, ParsesLineWithMillionsOfSpaces) {
  std::string text = "node1:7000";
  for (int count = 0; count < 4'000'000; ++count) text += "\xc2\xa0";
  EXPECT_THAT(parse_contacts(text), testing::SizeIs(1));
}

}  // namespace
}  // namespace weft::formats
