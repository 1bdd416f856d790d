#include "diagnosis/messages.hpp"

#include <weft/diagnosis.hpp>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/text.hpp"

namespace weft {
namespace detail::ofi {
namespace {

// Counts insertions, deletions, substitutions and transpositions of adjacent characters.
std::size_t compute_edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> second_previous_row;
  std::vector<std::size_t> previous_row(b.size() + 1);
  std::iota(previous_row.begin(), previous_row.end(), 0);
  for (std::size_t i = 1; i <= a.size(); ++i) {
    std::vector<std::size_t> row(b.size() + 1, i);
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({previous_row[j] + 1, row[j - 1] + 1, previous_row[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        row[j] = std::min(row[j], second_previous_row[j - 2] + 1);
    }
    second_previous_row = std::exchange(previous_row, std::move(row));
  }
  return previous_row.back();
}

}  // namespace

std::string format_version(std::uint32_t version) {
  return std::to_string(FI_MAJOR(version)) + '.' + std::to_string(FI_MINOR(version));
}

std::string format_list(std::vector<std::string> items, std::string_view conjunction) {
  if (items.size() < 2) return join(items, "");
  const std::string last = std::move(items.back());
  items.pop_back();
  return join(items, ", ") + ' ' + std::string(conjunction) + ' ' + last;
}

std::string find_closest_match(std::string_view word, const std::vector<std::string>& choices) {
  std::string best;
  std::size_t distance_limit = word.size() < 5 ? 2 : 3;
  for (const auto& choice : choices) {
    const auto distance = compute_edit_distance(to_lower_case(word), to_lower_case(choice));
    if (distance >= distance_limit) continue;
    distance_limit = distance;
    best = choice;
  }
  return best;
}

}  // namespace detail::ofi

namespace {

std::string format_verdict(const diagnosis::verdict& result) {
  if (result.matches()) return "matches on " + detail::ofi::format_list(result.domains) + '.';
  std::vector<std::string> texts(result.findings.size());
  std::ranges::transform(result.findings, texts.begin(), &diagnosis::finding::text);
  return detail::join(texts, " Also, ");
}

}  // namespace

std::string_view to_string(diagnosis::cause value) noexcept {
  constexpr std::array names = {
      "unknown_provider", "not_built_in",  "filtered_out",      "no_device",      "no_driver",         "no_permission",
      "port_down",        "no_ip_address", "unknown_interface", "host_not_found", "address_not_local", "address_in_use",
      "no_route",         "endpoint_type", "capability",        "mode",           "mr_mode",           "attribute",
      "size_limit",       "memlock_limit", "descriptor_limit",  "api_version",    "unexplained"};
  static_assert(names.size() == static_cast<std::size_t>(diagnosis::cause::unexplained) + 1);
  return names[std::min(static_cast<std::size_t>(value), names.size() - 1)];
}

std::string diagnosis::finding::text() const { return problem + '.' + (cure.empty() ? "" : ' ' + cure + '.'); }

const diagnosis::verdict* diagnosis::find(std::string_view provider) const noexcept {
  const auto found = std::ranges::find(verdicts, provider, &verdict::provider);
  return found == verdicts.end() ? nullptr : &*found;
}

std::string diagnosis::summary() const {
  const std::string full_text = text();
  return full_text.substr(0, full_text.find('\n'));
}

std::string diagnosis::text() const {
  std::vector<std::string> lines;
  std::vector<std::vector<std::string>> providers;
  for (const auto& provider_verdict : verdicts) {
    std::string description = format_verdict(provider_verdict);
    const auto line = static_cast<std::size_t>(std::ranges::find(lines, description) - lines.begin());
    if (line == lines.size()) {
      lines.push_back(std::move(description));
      providers.emplace_back();
    }
    if (!provider_verdict.provider.empty()) providers[line].push_back(provider_verdict.provider);
  }
  for (std::size_t line = 0; line < lines.size(); ++line) {
    if (!providers[line].empty()) lines[line].insert(0, detail::join(providers[line], ", ") + ": ");
  }
  return detail::join(lines, "\n");
}

}  // namespace weft
