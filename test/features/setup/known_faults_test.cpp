// The table of libfabric's known faults, and its copy in the manual.

#include <gmock/gmock.h>

#include <algorithm>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "diagnosis/known_faults.hpp"
#include "diagnosis/messages.hpp"
#include "support/tools.hpp"

namespace weft::test {
namespace {

/// Returns the rows, without the header, of the Markdown table under `heading`.
std::vector<std::string> parse_table_rows(const std::string& page, const std::string& heading) {
  const std::size_t begin = page.find('\n', page.find("\n|---", page.find(heading)) + 1);
  return detail::split(page.substr(begin, page.find("\n\n", begin) - begin), "\n");
}

TEST(KnownFaults, TableEqualsManual) {
  std::vector<std::string> expected_rows;
  for (const auto& [provider, description, fixed_version, workaround] : detail::ofi::get_fault_table()) {
    const std::string version = fixed_version ? detail::ofi::format_version(*fixed_version) + ' ' : "";
    expected_rows.push_back("| " + std::string(provider) + " | " + std::string(description) + " | " + version + "| " +
                            std::string(workaround) + " |");
  }
  const std::string page = read_file(WEFT_SOURCE_DIRECTORY "/docs/providers.md");
  const std::string heading = "### Faults that you may notice";
  ASSERT_TRUE(page.contains(heading));
  EXPECT_THAT(parse_table_rows(page, heading), testing::ElementsAreArray(expected_rows));
}

TEST(KnownFaults, ReportsOnlyUnfixedFaultsOfUsableProviders) {
  const auto notices = detail::ofi::get_known_faults({{.provider = "tcp;ofi_rxm"}});
  const auto is_reported = [&](std::string_view text) {
    return std::ranges::any_of(notices, [&](const survey::notice& notice) { return notice.text.contains(text); });
  };
  EXPECT_TRUE(is_reported("A large send to a peer that has died never completes. weft sends from a copy"));
  EXPECT_EQ(is_reported("Each poll visits every connection"), fi_version() < FI_VERSION(1, 18));
  EXPECT_FALSE(is_reported("The registration cache"));
}

}  // namespace
}  // namespace weft::test
