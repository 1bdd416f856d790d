// The text form of a ticket. RC_PARAMS="seed=N" selects other cases than the default.

#include <weft/detail/core/ticket_fields.hpp>

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cstdlib>
#include <limits>
#include <string>

namespace weft::detail {
namespace {

using testing::HasSubstr;

constexpr std::uint64_t max_uint64 = std::numeric_limits<std::uint64_t>::max();
constexpr std::string_view safe_characters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_.";

// RapidCheck reads this once, in whichever test comes first.
[[maybe_unused]] const int seeded = ::setenv("RC_PARAMS", "seed=1", 0);

template <class Property>
void check_property(Property property) {
  EXPECT_TRUE(rc::check(property));
}

template <class T = std::uint64_t>
T generate_number() {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<T>());
}

std::size_t generate_below(std::size_t limit) { return generate_number<std::size_t>() % limit; }

ticket_fields generate_ticket() {
  const std::string label(61, 'a');
  const auto host = *rc::gen::element<std::string>("192.168.1.17", "::1", "localhost",
                                                   label + '.' + label + '.' + label + '.' + label + ".test");
  return {location::make(host, generate_number<std::uint16_t>()),
          {.issuer = incarnation{generate_number()},
           .grant = grant_id{generate_number()},
           .base = {generate_number() / 2, generate_number()},
           .offset = generate_number() / 4,
           .size = generate_number() / 4,
           .rights = static_cast<remote_access>(generate_below(4)),
           .misalignment = static_cast<std::uint8_t>(generate_below(8))}};
}

/// The parse error for `text`, or an empty string if it is valid.
std::string get_parse_error(std::string_view text) {
  try {
    ticket_fields::parse(text);
    return {};
  } catch (const failure& cause) {
    EXPECT_EQ(cause.get_code(), status::invalid_argument);
    return cause.what();
  }
}

TEST(TicketText, RoundTripsAndIsSafeInAHeader) {
  check_property([] {
    const ticket_fields ticket = generate_ticket();
    const std::string text = ticket.to_string();
    RC_ASSERT(text.size() <= 512U);
    RC_ASSERT(text.find_first_not_of(safe_characters) == std::string::npos);
    RC_ASSERT(ticket_fields::parse(text) == ticket);
    RC_ASSERT(ticket_fields::parse(" \t" + text + "\r\n") == ticket);
  });
}

TEST(TicketText, AnyChangedCharacterIsRejected) {
  check_property([] {
    std::string text = generate_ticket().to_string();
    char& changed = text[generate_below(text.size())];
    const char other =
        generate_below(4) == 0 ? generate_number<char>() : safe_characters[generate_below(safe_characters.size())];
    RC_PRE(other != changed);
    changed = other;
    RC_ASSERT(get_parse_error(text).starts_with("not a ticket: "));
  });
}

TEST(TicketText, TruncatedOrExtendedTextIsRejected) {
  check_property([] {
    const std::string text = generate_ticket().to_string();
    RC_ASSERT(!get_parse_error(text.substr(0, generate_below(text.size()))).empty());
    RC_ASSERT(!get_parse_error(text + std::string(1 + generate_below(8), safe_characters[generate_below(64)])).empty());
  });
}

TEST(TicketText, GarbageIsRejectedWithPrintableMessage) {
  check_property([](const std::string& garbage) {
    for (const std::string& text : {garbage, "weft1." + garbage}) {
      const std::string reason = get_parse_error(text);
      RC_ASSERT(!reason.empty());
      RC_ASSERT(std::ranges::none_of(reason, [](unsigned char character) { return character < ' '; }));
    }
  });
}

TEST(TicketText, ParseErrorsGiveReason) {
  const std::string text = ticket_fields::from_raw({4096, 7}, 100).to_string();
  std::string corrupted = text;
  corrupted[20] = 'Z';
  EXPECT_THAT(get_parse_error(" "), HasSubstr("empty"));
  EXPECT_THAT(get_parse_error("hello"), HasSubstr("does not begin with"));
  EXPECT_THAT(get_parse_error("weft2" + text.substr(5)), HasSubstr("version"));
  EXPECT_THAT(get_parse_error(text.substr(0, 30)), HasSubstr("it is truncated to 18 bytes"));
  EXPECT_THAT(get_parse_error(corrupted), HasSubstr("checksum"));
  EXPECT_THAT(get_parse_error(text + "%"), HasSubstr("character"));
  EXPECT_THAT(get_parse_error(text + std::string(512, 'A')), HasSubstr("longer than 512"));
}

TEST(TicketText, InvalidFieldsAreRejectedDespiteValidChecksum) {
  EXPECT_THAT(get_parse_error(ticket_fields{{}, {.rights = remote_access{4}}}.to_string()), HasSubstr("flags"));
  EXPECT_THAT(get_parse_error(ticket_fields{{}, {.offset = 1, .size = max_uint64}}.to_string()), HasSubstr("range"));
  ticket_fields invalid_owner;
  invalid_owner.owner.host = "a\r\nb";
  EXPECT_THAT(get_parse_error(invalid_owner.to_string()), HasSubstr("owner"));
}

TEST(TicketSlice, StaysWithinParent) {
  check_property([] {
    const ticket_fields parent = generate_ticket();
    const std::uint64_t offset = generate_number() % (parent.range.size + 1);
    const std::uint64_t remaining = parent.range.size - offset;
    const ticket_fields slice = parent.slice(offset, remaining);
    RC_ASSERT(slice.range.offset == parent.range.offset + offset);
    RC_ASSERT(slice.range.size == remaining);
    RC_ASSERT_THROWS_AS(std::ignore = parent.slice(offset, remaining + 1), failure);
    RC_ASSERT_THROWS_AS(std::ignore = parent.slice(max_uint64, 2), failure);
  });
}

}  // namespace
}  // namespace weft::detail
