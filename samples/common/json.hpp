// Boost.JSON, which json.cpp compiles once for all programs.
#pragma once

#include <boost/json/value.hpp>

#include <cstdio>

namespace sample {

/// Prints `value` on one line, in ASCII. Each string byte above 0x7e becomes the code point of the same number, so the
/// output is valid JSON even if a name from the system is not valid UTF-8.
void print_json_line(std::FILE* stream, const boost::json::value& value);

}  // namespace sample
