#include <weft/printable.hpp>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <string>

namespace weft::test {
namespace {

TEST(Printable, EscapesTerminalControlCharacters) {
  EXPECT_EQ(printable("plain text"), "plain text");
  EXPECT_EQ(printable(std::string("\x1b[2J\n\0\xff", 7)), R"(\x1b[2J\x0a\x00\xff)");
  EXPECT_EQ(printable(R"(\x1b)"), R"(\\x1b)");
}

RC_GTEST_PROP(Printable, YieldsOnlyPrintableAscii, (const std::string& text)) {
  RC_ASSERT(std::ranges::all_of(printable(text), [](char character) { return character >= ' ' && character <= '~'; }));
}

}  // namespace
}  // namespace weft::test
