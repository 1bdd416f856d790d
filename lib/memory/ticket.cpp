// A ticket's text is "weft1." and then, in unpadded base64url, these little-endian fields:
//
// rights u8, misalignment u8, incarnation u64, grant u64, key u64, base u64, offset u64, size u64,
// port u16, host (variable length), CRC-32 u32 of all preceding bytes

#include "memory/ticket.hpp"

#include <array>
#include <limits>
#include <vector>

#include "base/bytes.hpp"
#include "base/format.hpp"
#include "base/text.hpp"

namespace weft::detail {
namespace {

constexpr std::string_view family = "weft";
constexpr std::string_view prefix = "weft1.";
constexpr std::size_t max_text_length = 512;
constexpr std::string_view alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
constexpr std::uint64_t word_size = sizeof(std::uint64_t);
constexpr std::uint64_t address_space_size = std::numeric_limits<std::uint64_t>::max();

[[noreturn]] void throw_invalid_ticket(const std::string& reason) {
  // A ticket's text is a secret, so the message omits it.
  throw failure(status::invalid_argument, "not a ticket: " + reason);
}

void visit_fields(auto& archive, auto& ticket) {
  auto& range = ticket.range;
  archive(range.rights, range.misalignment, range.issuer, range.grant, range.base.key, range.base.address, range.offset,
          range.size, ticket.owner.port);
}

std::uint32_t crc32(const_segment bytes) noexcept {
  std::uint32_t crc = ~0U;
  for (const std::byte byte : bytes) {
    crc ^= std::to_integer<std::uint32_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) != 0 ? 0xedb88320U : 0);
  }
  return ~crc;
}

std::string to_base64(const_segment bytes) {
  std::string text;
  std::uint32_t bits = 0;
  unsigned count = 0;
  for (const std::byte byte : bytes) {
    bits = bits << 8U | std::to_integer<std::uint32_t>(byte);
    for (count += 8; count >= 6; count -= 6) text += alphabet[bits >> (count - 6) & 63U];
  }
  if (count > 0) text += alphabet[bits << (6 - count) & 63U];
  return text;
}

std::vector<std::byte> from_base64(std::string_view text) {
  std::vector<std::byte> bytes;
  std::size_t bits = 0;
  unsigned count = 0;
  for (const char character : text) {
    const auto value = alphabet.find(character);
    if (value == std::string_view::npos)
      throw_invalid_ticket("it contains the invalid character " + quoted({&character, 1}));
    bits = bits << 6U | value;
    if (count += 6; count >= 8) bytes.push_back(static_cast<std::byte>(bits >> (count -= 8)));
  }
  if (count >= 6 || (bits & ((1U << count) - 1)) != 0)
    throw_invalid_ticket("its base64 encoding is truncated or corrupt");
  return bytes;
}

std::string_view strip_prefix(std::string_view text) {
  if (text.size() > max_text_length)
    throw_invalid_ticket(format_text("text of {} characters is longer than {}", text.size(), max_text_length));
  if (text.empty()) throw_invalid_ticket("it is empty");
  if (text.starts_with(prefix)) return text.substr(prefix.size());
  if (const auto version = parse_version(family, text, "."); !version.empty())
    throw_invalid_ticket(describe_unsupported_version(version));
  throw_invalid_ticket("it does not begin with " + quoted(prefix));
}

bool has_raw_notification(const remote_transfer& op) noexcept {
  return op.notification && op.target.grant == grant_id::none;
}

std::uint64_t get_access_length(const remote_transfer& op) noexcept {
  return is_atomic(op) ? word_size : get_end_offset(op);
}

}  // namespace

std::string ticket_fields::to_string() const {
  std::array<std::byte, max_text_length> storage;
  byte_writer out(storage.data());
  visit_fields(out, *this);
  out.append(to_bytes(owner.host));
  out(crc32(out.get_written()));
  return std::string(prefix) + to_base64(out.get_written());
}

ticket_fields ticket_fields::parse(std::string_view text) {
  const std::vector<std::byte> bytes = from_base64(strip_prefix(trim(text)));
  ticket_fields ticket;
  std::uint32_t checksum = 0;
  byte_reader in(bytes);
  visit_fields(in, ticket);
  if (!in.is_ok() || in.get_remaining().size() < sizeof checksum)
    throw_invalid_ticket(format_text("it is truncated to {} bytes", bytes.size()));
  const std::string_view host = to_text(in.read_bytes(in.get_remaining().size() - sizeof checksum));
  in(checksum);
  if (checksum != crc32(std::span(bytes).first(bytes.size() - sizeof checksum))) {
    throw_invalid_ticket("its checksum does not match, so it is truncated or corrupt");
  }

  const remote_range& range = ticket.range;
  if (range.rights > remote_access::read_write || range.misalignment >= word_size)
    throw_invalid_ticket("it has unknown flags");
  if (!is_in_bounds(range.offset, range.size, address_space_size - range.base.address))
    throw_invalid_ticket("its range overflows the address space");
  try {
    if (!host.empty()) ticket.owner = location::make(host, ticket.owner.port);
  } catch (const failure& cause) {
    throw_invalid_ticket(std::string("its owner ") + cause.what());
  }
  return ticket;
}

ticket_fields ticket_fields::from_raw(rma_address remote_address, std::uint64_t size) {
  if (!is_in_bounds(remote_address.address, size, address_space_size))
    throw_invalid_ticket(format_text("its range of {} bytes overflows the address space", size));
  return {{},
          {.base = remote_address,
           .size = size,
           .rights = remote_access::read_write,
           .misalignment = static_cast<std::uint8_t>(remote_address.address % word_size)}};
}

ticket_fields ticket_fields::slice(std::uint64_t offset, std::uint64_t size) const {
  if (!is_in_bounds(offset, size, range.size)) {
    throw failure(status::invalid_argument,
                  format_text("a slice of {} at offset {} does not fit in a ticket of {}", format_byte_count(size),
                              offset, format_byte_count(range.size)));
  }
  ticket_fields sliced = *this;
  sliced.range.offset += offset;
  sliced.range.size = size;
  return sliced;
}

remote_access get_required_rights(transfer::opcode kind) noexcept {
  if (kind == transfer::opcode::put) return remote_access::write;
  return kind == transfer::opcode::get ? remote_access::read : remote_access::read_write;
}

status check_access(const remote_transfer& op) noexcept {
  if (!is_access_allowed(op.target.rights, op.target.size, get_required_rights(op.kind), op.offset,
                         get_access_length(op)))
    return status::access_denied;
  if (is_atomic(op) && is_device_grant(op.target.grant)) return status::not_supported;
  if (is_atomic(op) && (op.target.misalignment + op.target.offset + op.offset) % word_size != 0)
    return status::invalid_argument;
  if (has_raw_notification(op)) return status::not_supported;
  return op.plan ? op.plan->error : status::ok;
}

std::string describe_access_error(const remote_transfer& op) {
  if (const remote_access required = get_required_rights(op.kind); (op.target.rights & required) != required) {
    if (is_atomic(op)) return "an atomic needs a ticket that allows both reading and writing";
    return std::string("the ticket does not allow ") + (op.kind == transfer::opcode::put ? "writing" : "reading");
  }
  if (has_raw_notification(op)) return "a put with a ticket from ticket::from_raw cannot carry a notification";
  if (is_atomic(op) && is_device_grant(op.target.grant)) return "the ticket is for CUDA memory, which has no atomics";
  if (op.plan) return op.plan->error_text;
  const std::string access = format_byte_count(get_access_length(op)) + " at offset " + std::to_string(op.offset);
  if (check_access(op) == status::invalid_argument) return access + " are not 8-byte aligned in the owner's memory";
  return access + " do not fit in a ticket of " + format_byte_count(op.target.size);
}

}  // namespace weft::detail
