// Formatting of numbers and tables.

#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace bench {

/// At least three significant digits, so that a small count is never shown as zero. Empty for NaN.
std::string format_number(double value);

/// Like `64 B`, `1 MiB` or `1 MiB + 1`.
std::string format_size(std::size_t bytes);

using row = std::vector<std::string>;

/// A Markdown table, padded for terminals. The first row is the heading. Columns without values are omitted.
std::string format_table(const std::vector<row>& rows);

}  // namespace bench
