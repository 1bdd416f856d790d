#pragma once

#include "rpc/protocol/link.hpp"

namespace weft::detail::calls {

/// Appends the size of `bytes`, which is at most `fragment_size`, to `header`, and sends both.
[[gnu::always_inline]] inline void send_whole_message(link& connection_link, frame_header& header, segment bytes) {
  header.out(static_cast<std::uint32_t>(bytes.size()));
  connection_link.send(header, bytes);
}

/// A message being sent, as views of up to two buffers that its sender owns.
class outgoing_message {
 public:
  void begin(segment first, segment second = {}) noexcept {
    parts_ = first.empty() ? std::array{second, first} : std::array{first, second};
  }
  void discard() noexcept { parts_ = {}; }

  /// The number of unsent bytes.
  [[nodiscard]] std::size_t size() const noexcept { return parts_[0].size() + parts_[1].size(); }

  /// Appends the message size to `header`, and sends it with the first fragment.
  void send_first_fragment(link& connection_link, frame_header& header) {
    header.out(static_cast<std::uint32_t>(size()));
    send_fragment(connection_link, header);
  }

  void send_next_fragment(link& connection_link, std::uint32_t slot) {
    frame_header header(frame_type::more, slot);
    send_fragment(connection_link, header);
  }

 private:
  void send_fragment(link& connection_link, frame_header& header) {
    const segment first = take_prefix(parts_[0], fragment_size);
    connection_link.send(header, first, take_prefix(parts_[1], fragment_size - first.size()));
  }

  static segment take_prefix(segment& source, std::size_t max_size) noexcept {
    const segment prefix = source.first(std::min(max_size, source.size()));
    source = source.subspan(prefix.size());
    return prefix;
  }

  std::array<segment, 2> parts_{};
};

/// A message being received. Its pages are committed only as its bytes arrive.
class incoming_message {
 public:
  /// `first` is the payload of `frame`. A single-frame message takes ownership of `frame`. Throws `failure` or
  /// `std::bad_alloc`.
  [[gnu::always_inline]] void begin(std::size_t size, const_segment first, message_bytes& frame) {
    if (first.size() != size) return begin_fragmented(size, first);
    missing_bytes_ = 0;
    message_.storage = std::move(frame);
    message_.bytes = to_text(first);
  }

  /// Throws `failure`.
  void append_fragment(const_segment bytes) {
    if (bytes.empty() || bytes.size() > missing_bytes_) {
      throw_protocol_violation("fragment has {} bytes, but its message lacks {}", bytes.size(), missing_bytes_);
    }
    std::ranges::copy(bytes, message_.storage.get() + message_.bytes.size() - missing_bytes_);
    missing_bytes_ -= bytes.size();
  }

  [[nodiscard]] bool is_incomplete() const noexcept { return missing_bytes_ > 0; }
  [[nodiscard]] std::string_view bytes() const noexcept { return message_.bytes; }

  received_message take() noexcept {
    missing_bytes_ = 0;
    return std::exchange(message_, {});
  }

 private:
  [[gnu::noinline]] void begin_fragmented(std::size_t size, const_segment first) {
    message_.storage = {static_cast<std::byte*>(allocate_node(size)), node_deleter{size}};
    message_.bytes = to_text({message_.storage.get(), size});
    missing_bytes_ = size;
    append_fragment(first);
  }

  received_message message_;
  std::size_t missing_bytes_ = 0;
};

inline segment as_segment(encoded_bytes& bytes) noexcept {
  return std::as_writable_bytes(std::span(bytes.data(), bytes.size()));
}

}  // namespace weft::detail::calls
