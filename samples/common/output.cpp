#include "common/output.hpp"

#include <weft/error.hpp>

#include <boost/system/system_error.hpp>

#include <cerrno>
#include <ranges>
#include <system_error>

namespace sample {

std::string vformat_text(std::string_view format, std::format_args args) { return std::vformat(format, args); }

// Unlike std::println, this writes the line and its newline together, so lines of several processes do not interleave.
void vprint_line(std::FILE* stream, std::string_view format, std::format_args args) {
  print_text(stream, vformat_text(format, args) + '\n');
  std::fflush(stream);
}

void print_text(std::FILE* stream, std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stream) != text.size()) {
    throw std::system_error(errno, std::generic_category(), "cannot write to file");
  }
}

std::string join_texts(const std::vector<std::string>& texts, std::string_view separator) {
  return texts | std::views::join_with(separator) | std::ranges::to<std::string>();
}

std::string get_error_message(const std::exception& failure) {
  const auto* system_error = dynamic_cast<const boost::system::system_error*>(&failure);
  const bool has_own_text = !system_error || dynamic_cast<const weft::setup_error*>(&failure) != nullptr;
  return has_own_text ? failure.what() : system_error->code().message();
}

void log_to_stderr(weft::log_level level, std::string_view text) {
  if (level != weft::log_level::info) print_line(stderr, "{}", text);
}

}  // namespace sample
