// Formatting and printing. The templates only check the format string and erase the argument types, so the formatting
// code is compiled once, in output.cpp, and not in every program.
#pragma once

#include <weft/fabric_options.hpp>

#include <cstdio>
#include <exception>
#include <format>
#include <string>
#include <string_view>
#include <vector>

namespace sample {

std::string vformat_text(std::string_view format, std::format_args args);
void vprint_line(std::FILE* stream, std::string_view format, std::format_args args);

/// Like `std::format`.
template <class... Args>
std::string format_text(std::format_string<Args...> format, Args&&... args) {
  return vformat_text(format.get(), std::make_format_args(args...));
}

/// Prints one line and flushes `stream`, so that a pipe or log file receives it immediately.
template <class... Args>
void print_line(std::FILE* stream, std::format_string<Args...> format, Args&&... args) {
  vprint_line(stream, format.get(), std::make_format_args(args...));
}

/// Writes `text` with one `fwrite`, and does not flush. Throws `std::system_error` on a short write.
void print_text(std::FILE* stream, std::string_view text);

std::string join_texts(const std::vector<std::string>& texts, std::string_view separator);

/// Like `what()`, but without the error number and source location that Boost appends.
std::string get_error_message(const std::exception& failure);

/// For `fabric_options::log`.
void log_to_stderr(weft::log_level level, std::string_view text);

}  // namespace sample
