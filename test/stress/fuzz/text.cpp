// Parses the input as an address, a ticket and a contact file. Accepted values must survive a round trip.

#include <weft/detail/core/contact_core.hpp>
#include <weft/detail/core/ticket_fields.hpp>

#include <sys/mman.h>
#include <unistd.h>

#include <optional>
#include <string>

#include "script.hpp"

namespace weft::fuzz {
namespace {

/// Returns `nullopt` if `parse` rejects the input.
template <class Parse>
auto try_parse(Parse parse) -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const failure& cause) {
    require(cause.get_code() == status::invalid_argument, "invalid text fails with invalid_argument");
    const std::string_view reason = cause.what();
    require(is_printable(reason) && reason.size() < 1024, "the error text is printable and shorter than 1024 bytes");
    return std::nullopt;
  }
}

void check_round_trip(const ticket_fields& ticket) {
  const std::string text = ticket.to_string();
  require(try_parse([&] { return ticket_fields::parse(text); }) == ticket, "a ticket survives a round trip");
}

void check_round_trip(const location& address) {
  require(try_parse([&] { return location::parse(address.to_string()); }) == address,
          "an address survives a round trip");
  check_round_trip(ticket_fields{.owner = address});
}

// A fuzzer cannot guess the checksum, so weft's own writer encodes the arbitrary fields.
std::string make_arbitrary_ticket(std::string_view data) {
  script input(to_bytes(data));
  ticket_fields fields;
  remote_range& range = fields.range;
  input(range.rights, range.misalignment, range.base.address, range.offset, range.size, fields.owner.port);
  fields.owner.host = to_text(input.next_bytes()).substr(0, 400);
  return fields.to_string();
}

std::optional<std::vector<location>> parse_contact_file(std::string_view text) {
  static const int file = ::memfd_create("contacts", MFD_CLOEXEC);
  require(::ftruncate(file, 0) == 0 && ::pwrite(file, text.data(), text.size(), 0) == std::ssize(text),
          "the file is written");
  return try_parse([] { return read_contacts("/proc/self/fd/" + std::to_string(file)); });
}

void run(std::string_view text) {
  if (const auto address = try_parse([&] { return location::parse(text); })) check_round_trip(*address);
  if (const auto address = try_parse([&] { return location::make(text, 0); })) check_round_trip(*address);

  if (const auto ticket = try_parse([&] { return ticket_fields::parse(text); })) check_round_trip(*ticket);
  if (const auto ticket = try_parse([&] { return ticket_fields::parse(make_arbitrary_ticket(text)); }))
    check_round_trip(*ticket);

  if (const auto addresses = parse_contact_file(text)) {
    std::string lines;
    for (const location& address : *addresses) lines += address.to_string() + '\n';
    require(parse_contact_file(lines) == addresses, "a contact file survives a round trip");
  }
}

}  // namespace
}  // namespace weft::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  weft::fuzz::run({reinterpret_cast<const char*>(data), size});
  return 0;
}
