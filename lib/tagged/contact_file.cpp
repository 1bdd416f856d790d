#include <weft/detail/core/contact_core.hpp>
#include <weft/detail/core/status.hpp>
#include <weft/printable.hpp>

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <memory>

#include "base/random.hpp"
#include "base/text.hpp"

namespace weft::detail {
namespace {

constexpr std::size_t max_file_size = std::size_t{16} << 20U;
constexpr std::string_view utf8_bom = "\xef\xbb\xbf";

using file_ptr = std::unique_ptr<std::FILE, decltype([](std::FILE* file) { std::fclose(file); })>;

std::string format_path(const std::filesystem::path& file) { return printable(file.string()); }

[[noreturn]] void throw_file_error(const std::string& action, const std::filesystem::path& file, int error) {
  throw failure(status{error},
                "cannot " + action + " the contact file " + format_path(file) + ": " + describe(status{error}));
}

std::string read_contact_file(const std::filesystem::path& file) {
  const file_ptr in(std::fopen(file.c_str(), "rbe"));
  if (!in) throw_file_error("read", file, errno);
  std::string text;
  for (std::array<char, 4096> block{}; !std::feof(in.get());) {
    text.append(block.data(), std::fread(block.data(), 1, block.size(), in.get()));
    if (std::ferror(in.get())) throw_file_error("read", file, errno);
    if (text.size() > max_file_size) {
      throw failure(status::invalid_argument, format_path(file) + " is not a contact file: it is larger than 16 MiB");
    }
  }
  return text;
}

// Windows editors may save UTF-16. Addresses are ASCII, so U+00A0 becomes a space and other non-ASCII characters `?`.
std::string convert_from_utf16(std::string text) {
  const bool is_little_endian = text.starts_with("\xff\xfe");
  if (!is_little_endian && !text.starts_with("\xfe\xff")) return text;
  std::string converted;
  for (std::size_t index = 2; index + 1 < text.size(); index += 2) {
    const char low = text[is_little_endian ? index : index + 1];
    const bool is_latin = text[is_little_endian ? index + 1 : index] == 0;
    converted += is_latin && low == '\xa0' ? ' ' : is_latin && low > 0 ? low : '?';
  }
  return converted;
}

// Removes the comment and surrounding white space, including no-break spaces and the BOMs of concatenated files.
std::string extract_address(std::string_view line) {
  std::string text(line);
  for (const std::string_view separator : {utf8_bom, std::string_view("\xc2\xa0")}) {
    for (auto index = text.find(separator); index != std::string::npos; index = text.find(separator, index))
      text.replace(index, separator.size(), separator.size(), ' ');  // Equal length, so nothing is shifted.
  }
  return std::string(trim(std::string_view(text).substr(0, text.find('#'))));
}

// The line is optional in version 1. A later version has it before any new syntax. Throws `failure` for such a version.
bool is_version_line(std::string_view line) {
  const std::string_view version = parse_version("weft-contacts ", line, "");
  if (!version.empty() && version != "1")
    throw failure(status::invalid_argument, describe_unsupported_version(version));
  return line == "weft-contacts 1";
}

void check_reachable(const location& address) {
  if (address.is_provider_name()) return;
  if (address.host.empty() || address.port == 0 || address.host == "0.0.0.0" || address.host == "::") {
    throw failure(status::invalid_argument, detail::quoted(address.to_string()) +
                                                " is not a place to reach a peer: it needs one host and one port");
  }
}

}  // namespace

std::vector<location> read_contacts(const std::filesystem::path& file) {
  const std::string text = convert_from_utf16(read_contact_file(file));
  std::vector<location> addresses;
  std::size_t line_number = 1;
  for (std::string_view rest = text; !rest.empty(); ++line_number) {
    const std::size_t end = std::min(rest.find_first_of("\r\n"), rest.size());
    try {
      if (const std::string address = extract_address(rest.substr(0, end));
          !address.empty() && !is_version_line(address)) {
        check_reachable(addresses.emplace_back(location::parse(address)));
      }
    } catch (const failure& cause) {
      throw failure(cause.get_code(),
                    format_path(file) + ", line " + std::to_string(line_number) + ": " + cause.what());
    }
    rest.remove_prefix(end);
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<std::size_t>(1, rest.size()));
  }
  if (addresses.empty())
    throw failure(status::invalid_argument, format_path(file) + " has no address; write one on each line");
  return addresses;
}

void write_contacts(const std::filesystem::path& file, const std::vector<location>& addresses) {
  if (addresses.empty()) throw failure(status::invalid_argument, "a contact file needs at least one address");
  std::string text;
  for (const location& address : addresses) {
    check_reachable(address);
    if (address.host.contains('#')) {
      throw failure(status::invalid_argument,
                    detail::quoted(address.host) + " has a #, which begins a comment in a contact file");
    }
    text += address.to_string() + '\n';
  }
  // In the same directory, because a rename is atomic only within one file system.
  const auto temporary_file = file.parent_path() / (".contact-" + std::to_string(generate_secret()));
  const file_ptr out(std::fopen(temporary_file.c_str(), "wxe"));
  if (!out) throw_file_error("write", file, errno);
  if (std::fputs(text.c_str(), out.get()) < 0 || std::fflush(out.get()) != 0 || ::fsync(::fileno(out.get())) != 0 ||
      std::rename(temporary_file.c_str(), file.c_str()) != 0) {
    const int error = errno;
    std::remove(temporary_file.c_str());
    throw_file_error("write", file, error);
  }
}

std::optional<status> probe_contact_file(const std::filesystem::path& file) {
  std::error_code ec;
  const auto size = std::filesystem::file_size(file, ec);
  // A shell or an editor creates the file before writing its contents.
  if (ec == std::errc::no_such_file_or_directory || (!ec && size == 0)) return std::nullopt;
  return status{ec.value()};
}

}  // namespace weft::detail
