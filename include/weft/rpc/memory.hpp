#pragma once

#include <weft/detail/access.hpp>
#include <weft/detail/core/rpc_core.hpp>

#include <boost/asio/buffer.hpp>

#include <cstddef>
#include <cstdint>

namespace weft::detail::calls {

/// The value inside a `readable` or a `writable`.
struct memory_reference {
  std::byte* data = nullptr;  ///< The start of the memory. Only the client sets it.
  std::uint64_t size = 0;
  std::uint64_t call = 0;  ///< The serial number of the call. Only the server sets it.
  std::size_t index = 0;   ///< The memory's index among the call's attachments. Only the server sets it.
};

}  // namespace weft::detail::calls

namespace weft::rpc {

/// A field of a request that refers to memory in the client. The server's handler may read that memory with
/// `call::async_get`.
///
/// The memory must stay valid until the call completes. From then on the server cannot read it. If it lies in
/// a region or pool with `remote_access::read`, the server gets the key of that whole region, and only weft in the
/// server's process enforces the bounds and the end of the call.
class readable {
 public:
  /// Constructs a `readable` that refers to no memory.
  readable() = default;

  /// Refers to `memory` without copying it. The memory must stay valid until the call completes.
  explicit readable(boost::asio::const_buffer memory) noexcept
      : value_{static_cast<std::byte*>(const_cast<void*>(memory.data())), memory.size()} {}

  /// Returns the size of the memory, in bytes. On the server this is the client's claim, so check it before you
  /// allocate that much.
  [[nodiscard]] std::uint64_t size() const noexcept { return value_.size; }

 private:
  friend detail::access;
  explicit readable(detail::calls::memory_reference value) noexcept : value_(value) {}

  detail::calls::memory_reference value_;
};

/// A field of a request that refers to memory in the client. The server's handler may write to that memory with
/// `call::async_put`.
///
/// The memory must stay valid until the call completes. From then on the server cannot write to it. If it lies
/// in a region or pool with `remote_access::write`, the server gets the key of that whole region, and only weft in the
/// server's process enforces the bounds and the end of the call.
class writable {
 public:
  /// Constructs a `writable` that refers to no memory.
  writable() = default;

  /// Refers to `memory` without copying it. The memory must stay valid until the call completes.
  explicit writable(boost::asio::mutable_buffer memory) noexcept
      : value_{static_cast<std::byte*>(memory.data()), memory.size()} {}

  /// Returns the size of the memory, in bytes.
  [[nodiscard]] std::uint64_t size() const noexcept { return value_.size; }

 private:
  friend detail::access;
  explicit writable(detail::calls::memory_reference value) noexcept : value_(value) {}

  detail::calls::memory_reference value_;
};

}  // namespace weft::rpc
