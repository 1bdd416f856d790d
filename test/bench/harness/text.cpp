#include "harness/text.hpp"

#include <algorithm>
#include <cmath>
#include <format>

#include "workloads.hpp"

namespace bench {
namespace {

std::size_t count_code_points(const std::string& utf8) {
  return static_cast<std::size_t>(std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; }));
}

}  // namespace

std::string format_number(double value) {
  if (std::isnan(value)) return "";
  if (value == 0) return "0";
  const int decimals = 2 - static_cast<int>(std::floor(std::log10(std::abs(value))));
  return std::format("{:.{}f}", value, std::clamp(decimals, 0, 6));
}

std::string format_size(std::size_t bytes) {
  if (bytes > kibibyte && bytes % kibibyte == 1) return format_size(bytes - 1) + " + 1";
  if (bytes % mebibyte == 0) return std::format("{} MiB", bytes / mebibyte);
  if (bytes % kibibyte == 0) return std::format("{} KiB", bytes / kibibyte);
  return std::format("{} B", bytes);
}

std::string format_table(const std::vector<row>& rows) {
  row lines(rows.size(), "|");
  std::string separator = "|";
  for (std::size_t column = 0; column < rows.front().size(); ++column) {
    if (std::all_of(rows.begin() + 1, rows.end(), [&](const row& cells) { return cells[column].empty(); })) continue;
    std::size_t width = 0;
    for (const row& cells : rows) width = std::max(width, count_code_points(cells[column]));
    for (std::size_t index = 0; index < rows.size(); ++index) {
      const std::string& cell = rows[index][column];
      lines[index] += " " + cell + std::string(width - count_code_points(cell), ' ') + " |";
    }
    separator += std::string(width + 2, '-') + "|";
  }
  lines.insert(lines.begin() + 1, separator);
  std::string text;
  for (const std::string& line : lines) text += line + "\n";
  return text;
}

}  // namespace bench
