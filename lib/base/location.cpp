#include <weft/detail/core/location.hpp>
#include <weft/detail/core/status.hpp>

#include <arpa/inet.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>
#include <vector>

#include "base/format.hpp"
#include "base/text.hpp"

namespace weft::detail {
namespace {

constexpr std::size_t max_host_length = 253;
constexpr std::size_t max_label_length = 63;
constexpr std::string_view digits = "0123456789";
constexpr std::string_view name_characters = "abcdefghijklmnopqrstuvwxyz0123456789-_.";

[[noreturn]] void throw_invalid_address(std::string_view text, const std::string& reason) {
  throw failure(status::invalid_argument, quoted(text) + " is not an address: " + reason);
}

bool consists_of(std::string_view text, std::string_view characters) {
  return text.find_first_not_of(characters) == std::string_view::npos;
}

// Removes the invisible characters that editors and web pages leave around text.
std::string_view trim_invisible(std::string_view text) {
  // The BOM, and the no-break, zero-width, narrow no-break and ideographic spaces, and the directional marks.
  constexpr std::array<std::string_view, 7> invisible_characters{"\uFEFF", "\u00A0", "\u200B", "\u202F",
                                                                 "\u3000", "\u200E", "\u200F"};
  for (std::size_t previous_size = 0; std::exchange(previous_size, text.size()) != text.size();) {
    text = trim(text);
    for (const std::string_view character : invisible_characters) {
      if (text.starts_with(character)) text.remove_prefix(character.size());
      if (text.ends_with(character)) text.remove_suffix(character.size());
    }
  }
  return text;
}

// Removes what cannot change the meaning of an address: white space, enclosing quotes and a trailing slash.
std::string_view strip_decoration(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> delimiters{
      {{"\"", "\""}, {"'", "'"}, {"`", "`"}, {"<", ">"}, {"(", ")"}, {"\u201C", "\u201D"}, {"\u2018", "\u2019"}}};
  text = trim_invisible(text);
  for (const auto& [open, close] : delimiters) {
    if (!text.starts_with(open) || !text.substr(open.size()).ends_with(close)) continue;
    const std::string_view inner = text.substr(open.size(), text.size() - open.size() - close.size());
    // An empty host is the wildcard, which empty quotes must not select.
    if (!inner.contains(close) && !trim_invisible(inner).empty()) text = trim_invisible(inner);
  }
  if (text.size() > 1 && text.ends_with('/') && !text.contains("://")) text.remove_suffix(1);
  return text;
}

bool is_number(std::string_view text) { return !text.empty() && consists_of(text, digits); }

// Whether `text` has only the characters of an IPv6 address, with an optional zone, and enough colons.
bool resembles_ipv6(std::string_view text) {
  return consists_of(text.substr(0, text.find('%')), "0123456789abcdefABCDEF:.") &&
         (text.contains("::") || std::ranges::count(text, ':') > 2) && !text.substr(0, text.find(':')).contains('.');
}

// Names the syntax around `body` that belongs to a list, a URL or a shell, or returns an empty string.
std::string describe_foreign_syntax(std::string_view body) {
  const auto contains_any = [&](std::string_view characters) { return body.find_first_of(characters) != body.npos; };
  const std::string scheme = to_lower_case(body.substr(0, body.find(':')));
  const std::string_view rest = body.substr(std::min(scheme.size() + 1, body.size()));
  const bool has_scheme_syntax = !rest.empty() && !scheme.empty() && consists_of(scheme, name_characters);
  if (has_scheme_syntax && scheme.starts_with("fi_") && rest.starts_with("//")) return {};

  const std::vector<std::string> words = split(body.substr(0, 2 * max_host_length), " \t\r\n");
  if (contains_any("$")) return "it contains a variable that has not been expanded";
  if (contains_any("#")) return "remove the comment or fragment that starts at '#'";
  if (const auto bracket = scheme.find('['); bracket != scheme.npos && bracket > 0 && scheme.contains(']'))
    return "it is a host range; write one HOST:PORT";
  if (body.ends_with(',') || body.ends_with(';')) return format_text("remove the trailing '{}'", body.back());
  if (contains_any(",;|") ||
      std::ranges::count_if(words, [](const auto& word) { return word.contains(':') && word.size() > 1; }) > 1)
    return "it is a list; write one HOST:PORT";
  if (contains_any("\"'`")) return "it contains an unmatched quote";
  if (words.size() > 1) return "it contains white space; write HOST:PORT";
  if (contains_any("=") && !contains_any("?")) return "remove the prefix " + quoted(body.substr(0, body.find('=') + 1));

  constexpr std::array<std::string_view, 10> known_schemes{"tcp",  "udp", "weft", "verbs", "rdma",
                                                           "unix", "shm", "ofi",  "http",  "https"};
  const bool is_known_scheme = std::ranges::contains(known_schemes, scheme) && !is_number(rest);
  const std::string_view second_field = rest.substr(0, rest.find(':'));
  const bool precedes_address = rest.contains(':') && !second_field.empty() && !is_number(second_field) &&
                                !resembles_ipv6(body) && !contains_any("@") &&
                                (rest.starts_with('[') || std::ranges::count(rest, ':') == 1);
  if (has_scheme_syntax && (rest.starts_with("//") || is_known_scheme || precedes_address)) {
    return format_text(
        "write HOST:PORT without a scheme such as {}; WEFT_PROVIDER or fabric_options::provider selects the provider",
        quoted(scheme + (rest.starts_with("//") ? "://" : ":")));
  }
  if (contains_any("@")) return "remove the user name before '@'; write HOST:PORT";
  if (body.starts_with("//")) return "remove the leading \"//\"";
  if (const auto suffix = body.find_first_of("/?"); suffix != body.npos)
    return "remove the path, query or prefix length " + quoted(body.substr(suffix));
  return {};
}

// Returns `text` without decoration. Throws `failure` if it has syntax that cannot be ignored.
std::string_view extract_body(std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    throw_invalid_address(text, "it is UTF-16; convert it to UTF-8");
  const std::string_view body = strip_decoration(text);
  // Version 1 has no prefix. A later address format would start with its version, as a URI scheme.
  if (const auto version = parse_version("weft", body, "://"); !version.empty() && version != "1")
    throw_invalid_address(text, describe_unsupported_version(version));
  if (const std::string reason = describe_foreign_syntax(body); !reason.empty()) throw_invalid_address(text, reason);
  const auto unprintable =
      std::ranges::find_if(body, [](char character) { return character <= ' ' || character > '~'; });
  if (unprintable != body.end()) {
    throw_invalid_address(text, "it contains a space, a control character or a non-ASCII character, at " +
                                    quoted(std::string_view(unprintable, body.end())));
  }
  return body;
}

// The canonical text of a numeric address, or an empty string if `host` is not one.
std::string canonicalize_numeric_host(int family, const std::string& host) {
  std::array<unsigned char, sizeof(in6_addr)> binary{};
  std::array<char, INET6_ADDRSTRLEN> canonical{};
  if (::inet_pton(family, host.c_str(), binary.data()) != 1) return {};
  return ::inet_ntop(family, binary.data(), canonical.data(), canonical.size());
}

std::string parse_ipv6_host(std::string_view host, std::string_view text) {
  const auto percent = std::min(host.find('%'), host.size());
  const std::string canonical = canonicalize_numeric_host(AF_INET6, std::string(host.substr(0, percent)));
  if (canonical.empty()) throw_invalid_address(text, quoted(host) + " is not a valid IPv6 address");
  const std::string_view zone = host.substr(percent);
  if (!zone.empty() &&
      (zone.size() == 1 || zone.size() > IF_NAMESIZE || !consists_of(to_lower_case(zone.substr(1)), name_characters))) {
    throw_invalid_address(text, "an interface name must follow the %");
  }
  return canonical + std::string(zone);
}

std::string parse_host_name(std::string_view host, std::string_view text) {
  std::string name = to_lower_case(host);
  if (const auto index = name.find_first_not_of(name_characters); index != std::string::npos) {
    throw_invalid_address(
        text, format_text("a host name may contain only letters, digits, '-', '_' and '.', but has '{}'", name[index]));
  }
  for (std::string_view remaining = name; !remaining.empty();) {
    const auto length = std::min(remaining.find('.'), remaining.size());
    if (length == 0 || length > max_label_length)
      throw_invalid_address(
          text, format_text("host name label length {} is not in the range 1 to {}", length, max_label_length));
    remaining.remove_prefix(std::min(length + 1, remaining.size()));
  }
  return name;
}

std::string parse_host(std::string_view host, std::string_view text) {
  if (host.size() > max_host_length)
    throw_invalid_address(text, format_text("host of {} characters is longer than {}", host.size(), max_host_length));
  if (host.empty() || host == "*") return "0.0.0.0";
  if (const auto scheme_end = host.find("://"); scheme_end != std::string_view::npos) {
    const std::string scheme = to_lower_case(host.substr(0, scheme_end));
    if (!scheme.starts_with("fi_") || !consists_of(scheme, name_characters)) {
      throw_invalid_address(text,
                            "write HOST:PORT without a scheme; only libfabric names, such as fi_ns://node, have one");
    }
    if (scheme_end + 3 == host.size()) throw_invalid_address(text, "a name must follow the ://");
    return scheme + std::string(host.substr(scheme_end));
  }
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  if (has_brackets) host = host.substr(1, host.size() - 2);
  if (host.contains("]:") || (std::ranges::count(host, ':') == 1 && is_number(host.substr(host.find(':') + 1))))
    throw_invalid_address(text, "the host " + quoted(host) + " already includes a port");
  if (host.contains('[') != host.contains(']'))
    throw_invalid_address(text, host.contains('[') ? "the closing ] is missing" : "the opening [ is missing");
  if (host.contains(':') && !has_brackets && !resembles_ipv6(host))
    throw_invalid_address(text, "it has too many colons; write HOST:PORT");
  if (host.contains(':')) return parse_ipv6_host(host, text);
  if (!consists_of(host, ".0123456789")) return parse_host_name(host, text);
  std::string canonical = canonicalize_numeric_host(AF_INET, std::string(host));
  if (canonical.empty())
    throw_invalid_address(text, "an IPv4 address must be four numbers from 0 to 255, without leading zeros");
  return canonical;
}

std::uint16_t parse_port(std::string_view port, std::string_view text) {
  if (port.empty()) throw_invalid_address(text, "the port is missing after the colon");
  std::uint16_t number = 0;
  if (!consists_of(port, digits) || std::from_chars(port.data(), port.data() + port.size(), number).ec != std::errc()) {
    throw_invalid_address(text, "the port must be a number from 0 to 65535, but is " + quoted(port));
  }
  return number;
}

}  // namespace

location location::make(std::string_view host, std::uint16_t port) {
  location result{parse_host(extract_body(host), host), port};
  if (result.is_provider_name() && port != 0)
    throw_invalid_address(host, format_text("a provider-specific name has no port, but port is {}", port));
  return result;
}

location location::parse(std::string_view text) {
  const std::string_view body = extract_body(text);
  if (body.empty()) throw_invalid_address(text, "it is empty; write HOST:PORT");
  if (body.contains("://")) return {parse_host(body, text), 0};
  if (is_number(body)) throw_invalid_address(text, "it is only a port; write HOST:PORT");
  if (body.starts_with('[') && body.ends_with(']') && std::ranges::count(body, ':') == 1)
    throw_invalid_address(text, "remove the brackets, which may enclose only the host");

  const auto colon = body.rfind(':');
  if (colon == std::string_view::npos || body.back() == ']')
    throw_invalid_address(text, "the port is missing; write HOST:PORT");
  const std::string_view host = body.substr(0, colon);
  if (host.contains(':') && resembles_ipv6(body))
    throw_invalid_address(text, "an IPv6 address must be in brackets, followed by the port, as in [::1]:80");
  if (body.starts_with('[') && body.contains(']') && !host.contains(']'))
    throw_invalid_address(text, "a colon must separate the closing ] from the port");
  return {parse_host(host, text), parse_port(body.substr(colon + 1), text)};
}

std::string location::to_string() const {
  if (host.empty() || is_provider_name()) return host;
  const bool ipv6 = host.contains(':');
  return (ipv6 ? '[' + host + ']' : host) + ':' + std::to_string(port);
}

}  // namespace weft::detail
