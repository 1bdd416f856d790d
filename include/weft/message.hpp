#pragma once

#include <weft/detail/access.hpp>
#include <weft/detail/core/channel_core.hpp>

#include <boost/asio/buffer.hpp>

#include <cstddef>
#include <string_view>
#include <utility>

namespace weft {

/// A message that a `channel` or an `rdm_endpoint` has received. It owns its bytes, may outlive that object, and may be
/// destroyed on any thread.
class message {
 public:
  /// Constructs an empty message.
  message() = default;

  /// Returns the message's bytes, which are aligned for any fundamental type.
  [[nodiscard]] std::byte* data() noexcept { return bytes_.get(); }

  /// Returns the message's bytes, which are aligned for any fundamental type.
  [[nodiscard]] const std::byte* data() const noexcept { return bytes_.get(); }
  [[nodiscard]] std::size_t size() const noexcept { return bytes_ ? bytes_.get_deleter().size : 0; }
  [[nodiscard]] bool empty() const noexcept { return size() == 0; }

  /// Returns the message's bytes as an Asio buffer, which does not own them.
  [[nodiscard]] boost::asio::mutable_buffer buffer() noexcept { return {data(), size()}; }

  /// Returns the message's bytes as a read-only Asio buffer, which does not own them.
  [[nodiscard]] boost::asio::const_buffer buffer() const noexcept { return {data(), size()}; }

  /// Returns a view of the message's bytes as characters.
  [[nodiscard]] std::string_view text() const noexcept { return {reinterpret_cast<const char*>(data()), size()}; }

 private:
  friend detail::access;
  explicit message(detail::message_bytes bytes) noexcept : bytes_(std::move(bytes)) {}

  detail::message_bytes bytes_;
};

}  // namespace weft
