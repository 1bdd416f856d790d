// The frames of the call protocol, each of which is one message of a channel. docs/rpc-protocol.md specifies them.

#pragma once

#include <weft/detail/core/rpc_core.hpp>

#include <array>

#include "base/assert.hpp"
#include "base/bytes.hpp"
#include "base/format.hpp"

namespace weft::detail::calls {

inline constexpr std::string_view magic = "wrpc";
inline constexpr std::uint8_t major_version = 2;
inline constexpr std::uint8_t minor_version = 0;

/// Maximum bytes of a message or attachment in one frame.
inline constexpr std::size_t fragment_size = std::size_t{16} << 10U;
inline constexpr std::size_t max_header_size = 320;
inline constexpr std::size_t max_frame_size = max_header_size + fragment_size;

inline constexpr std::size_t min_message_limit = 1024;
inline constexpr std::size_t max_message_limit = std::size_t{1} << 30U;
inline constexpr std::size_t max_slot_count = 65'536;
inline constexpr std::size_t max_failure_text_size = 1024;
/// Up to this size, a `readable` is copied into its request, and a put is sent in frames.
inline constexpr std::size_t max_inline_size = std::size_t{8} << 10U;
inline constexpr std::uint64_t stream_window = std::uint64_t{256} << 10U;

/// Throws `failure`.
inline void check_message_limit(std::size_t size) {
  if (size < min_message_limit || size > max_message_limit) {
    throw failure(status::invalid_argument,
                  format_text("max_message_size {} is outside the range 1 KiB to 1 GiB", size));
  }
}

/// The credit that a stream value of `size` bytes consumes. The constant covers the reader's per-value overhead.
constexpr std::uint64_t get_credit_cost(std::uint64_t size) noexcept { return size + 128; }

enum class frame_type : std::uint8_t {
  // From the client.
  hello = 1,
  call,
  cancel,
  credit,  ///< From either side.
  finish,
  more,  ///< From either side.
  // From the server.
  welcome,
  reply,
  opened,
  value,  ///< From either side.
  put,
  expire,  ///< From the client: a `cancel` because of the call's deadline.
  released,
  closing,
  closed,
  batch,  ///< From either side. The link unpacks it.
  // From the client, and the server's response.
  ping = 30,
  pong,
};

namespace call_flag {
inline constexpr std::uint8_t kind_mask = std::to_underlying(method_kind::bidirectional_stream);
inline constexpr std::uint8_t deadline = 2;
inline constexpr std::uint8_t new_clock = 4;
inline constexpr std::uint8_t metadata = 16;
}  // namespace call_flag

enum class outcome : std::uint8_t {
  ok,
  failure,
  unavailable,
  unknown_method,  ///< If the method has another kind than the call, the code is 1 plus that kind.
  bad_message,
  overloaded,
  handler_failed,
  too_long,
  cancelled,
  expired,
  late,         ///< Not started, because its deadline appeared to have passed.
  interrupted,  ///< Ended by a shutdown, or by the end of the connection.
  bad_reply,    ///< The handler's reply or last stream value cannot be encoded.
};

/// Identifies a running server, whichever address leads to it.
enum class server_id : std::uint64_t { unknown = 0 };

/// The key of a grant, on a bulk rail.
struct grant_key {
  static constexpr std::uint32_t unregistered = 0xffff'ffff;

  grant_id grant = grant_id::none;
  /// 0: the server must look the key up. `unregistered`: there is no key, so the channel must copy the data.
  std::uint32_t rail = 0;
  rma_address remote_address;
};

/// An entry of the attachment table at the start of a request.
struct attachment_entry {
  static constexpr std::size_t wire_size = 37;
  void fields(auto& archive) {
    archive(rights, size, key.grant, key.rail, key.remote_address.address, key.remote_address.key);
  }
  [[nodiscard]] bool is_inline() const noexcept {
    return rights == remote_access::read && size <= max_inline_size && key.grant == grant_id::none;
  }

  remote_access rights = remote_access::none;
  std::uint64_t size = 0;
  grant_key key;
};

/// Takes `values` by value, so that the caller's variables can stay in registers.
template <class... Values>
[[noreturn, gnu::cold, gnu::noinline]] void throw_protocol_violation(std::format_string<const Values&...> pattern,
                                                                     Values... values) {
  throw failure(status::malformed_frame, "call protocol violation by the peer: " + format_text(pattern, values...));
}

/// Reads the fields of a frame. Throws `failure`.
class frame_reader {
 public:
  explicit frame_reader(const_segment bytes) noexcept : remaining_(bytes) {}

  template <class Value>
  [[gnu::always_inline]] Value read() {
    Value value{};
    (*this)(value);
    return value;
  }

  template <wire_scalar... Values>
  [[gnu::always_inline]] void operator()(Values&... values) {
    const std::byte* next = take((sizeof(Values) + ...)).data();
    (copy_little_endian(&values, std::exchange(next, next + sizeof values), sizeof values), ...);
  }

  [[gnu::always_inline]] const_segment take(std::size_t size) {
    if (size > remaining_.size())
      throw_protocol_violation("frame is truncated: a field needs {} bytes, but {} remain", size, remaining_.size());
    return std::exchange(remaining_, remaining_.subspan(size)).first(size);
  }

  [[nodiscard]] const_segment rest() const noexcept { return remaining_; }

  /// Reads the start of a hello or welcome frame. Throws `not_weft` or `version_mismatch`.
  void expect_version(frame_type expected_type) {
    if (remaining_.size() <= magic.size() || read<frame_type>() != expected_type ||
        to_text(take(magic.size())) != magic) {
      throw failure(status::not_weft, "the peer's first message is not a weft::rpc handshake");
    }
    if (const auto major = read<std::uint8_t>(); major != major_version) {
      throw failure(
          status::version_mismatch,
          format_text("the peer's call protocol version {} does not match local version {}", major, major_version));
    }
    read<std::uint8_t>();
  }

 private:
  const_segment remaining_;
};

/// The serialised fields of an outgoing frame.
class frame_header {
 public:
  explicit frame_header(frame_type type, const auto&... fields) noexcept { out(type, fields...); }
  frame_header(frame_header&&) = delete;

  void add_version() noexcept {
    out.append(to_bytes(magic));
    out(major_version, minor_version);
  }

  [[nodiscard]] std::size_t get_free_bytes() const noexcept { return storage_.size() - out.get_written().size(); }

 private:
  std::array<std::byte, max_header_size> storage_;

 public:
  byte_writer out{storage_.data()};
};

}  // namespace weft::detail::calls
