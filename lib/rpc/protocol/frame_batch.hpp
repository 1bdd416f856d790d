#pragma once

#include <cstring>

#include "rpc/protocol/fragments.hpp"

namespace weft::detail::calls {

/// Packs several frames into one message of the channel. On shared memory, a message for each call would move each
/// cache line of the ring to the polling peer and back.
class frame_batch {
  // A batch is sent when it has this size. A longer one would leave the peer idle.
  static constexpr std::size_t target_size = 1024;

 public:
  /// The last frame may have any size.
  static constexpr std::size_t max_size = target_size + sizeof(std::uint16_t) + max_frame_size;

  [[nodiscard]] bool empty() const noexcept { return bytes_.empty(); }
  [[nodiscard]] bool is_full() const noexcept { return bytes_.size() >= target_size; }

  void add_frame(std::span<const segment> parts, std::size_t size) {
    if (empty()) {
      bytes_.reserve_additional(target_size + max_header_size);
      *bytes_.extend(1) = static_cast<char>(frame_type::batch);
    }
    byte_writer out(reinterpret_cast<std::byte*>(bytes_.extend(sizeof(std::uint16_t) + size)));
    out(static_cast<std::uint16_t>(size));
    for (const segment part : parts) out.append(part);
  }

  /// Requires a frame. A single one is sent as it is.
  segment get_message() noexcept {
    const segment message = as_segment(bytes_);
    byte_reader in(message.subspan(1));
    std::uint16_t first_size = 0;
    in(first_size);
    return first_size == in.get_remaining().size() ? message.last(first_size) : message;
  }

  /// Passes each frame of `message`, which need not be a batch, to `on_frame`. Throws `failure`.
  template <class OnFrame>
  static void unpack_message(message_bytes&& message, OnFrame on_frame) {
    const const_segment bytes(message.get(), message.get_deleter().size);
    if (bytes.empty() || static_cast<frame_type>(bytes.front()) != frame_type::batch)
      return on_frame(std::move(message));
    for (frame_reader in(bytes.subspan(1)); !in.rest().empty();) {
      const const_segment source = in.take(in.read<std::uint16_t>());
      message_bytes frame(static_cast<std::byte*>(allocate_node(source.size())), node_deleter{source.size()});
      std::memcpy(frame.get(), source.data(), source.size());
      on_frame(std::move(frame));
    }
  }

 private:
  encoded_bytes bytes_;
};

}  // namespace weft::detail::calls
