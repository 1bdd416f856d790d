#include "rpc/protocol/metadata.hpp"

#include "rpc/protocol/frames.hpp"

namespace weft::detail::calls {
namespace {

constexpr std::size_t max_metadata_size = std::size_t{8} << 10U;
constexpr std::size_t max_metadata_key_size = 255;

/// A `u8` key size, a `u16` value size, the key and the value.
struct metadata_entry {
  static constexpr std::size_t header_size = 3;

  explicit metadata_entry(byte_reader& in) noexcept {
    std::uint8_t key_size = 0;
    std::uint16_t value_size = 0;
    in(key_size, value_size);
    key = to_text(in.read_bytes(key_size));
    value = to_text(in.read_bytes(value_size));
  }

  std::string_view key;
  std::string_view value;
};

}  // namespace

void append_metadata(outgoing_request& request, const std::map<std::string, std::string>& metadata) {
  std::size_t size = 0;
  for (const auto& [key, value] : metadata) {
    size += metadata_entry::header_size + key.size() + value.size();
    if (is_nonzero_up_to(key.size(), max_metadata_key_size)) continue;
    const std::string text = format_text("metadata key size {} is outside the range 1 to 255", key.size());
    return request.set_error(status::invalid_argument, encoded_bytes(text));
  }
  if (size > max_metadata_size) {
    const std::string text = format_text("metadata size {} exceeds limit {} bytes", size, max_metadata_size);
    return request.set_error(status::message_size, encoded_bytes(text));
  }
  request.has_metadata = true;
  byte_writer out(reinterpret_cast<std::byte*>(request.bytes.extend(sizeof(std::uint16_t) + size)));
  out(static_cast<std::uint16_t>(size));
  for (const auto& [key, value] : metadata) {
    out(static_cast<std::uint8_t>(key.size()), static_cast<std::uint16_t>(value.size()));
    out.append(to_bytes(key));
    out.append(to_bytes(value));
  }
}

std::optional<std::string_view> take_metadata(std::string_view& request) noexcept {
  byte_reader in(to_bytes(request));
  std::uint16_t size = 0;
  in(size);
  const const_segment entries = in.read_bytes(size);
  if (!in.is_ok() || size > max_metadata_size) return std::nullopt;
  for (byte_reader entry_reader(entries); !entry_reader.get_remaining().empty();) {
    if (metadata_entry(entry_reader).key.empty() || !entry_reader.is_ok()) return std::nullopt;
  }
  request = to_text(in.get_remaining());
  return to_text(entries);
}

std::optional<std::string_view> find_metadata(std::string_view entries, std::string_view key) noexcept {
  for (byte_reader in(to_bytes(entries)); !in.get_remaining().empty();) {
    if (const metadata_entry entry(in); entry.key == key) return entry.value;
  }
  return std::nullopt;
}

std::map<std::string, std::string> decode_metadata(std::string_view entries) {
  std::map<std::string, std::string> metadata;
  for (byte_reader in(to_bytes(entries)); !in.get_remaining().empty();) {
    const metadata_entry entry(in);
    metadata.emplace(entry.key, entry.value);
  }
  return metadata;
}

}  // namespace weft::detail::calls
