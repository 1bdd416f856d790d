// The payload of a `device` frame. docs/protocol.md specifies it.

#pragma once

#include "channel/protocol/frames.hpp"
#include "memory/cuda/driver.hpp"

namespace weft::detail::device {

/// The initiator assigns the slots of both sides' windows. Puts use the first half, so that a late write of a cancelled
/// put never reaches the data of a get.
inline constexpr std::size_t slots_per_direction = 4;
inline constexpr std::size_t host_slot_count = 2 * slots_per_direction;
/// A window on the host has one of these sizes.
inline constexpr std::size_t host_window_size = std::size_t{16} << 20U;
inline constexpr std::size_t small_window_size = std::size_t{256} << 10U;
/// A window on a device serves one direction.
inline constexpr std::size_t device_slot_size = std::size_t{8} << 20U;
inline constexpr std::size_t device_window_size = slots_per_direction * device_slot_size;

/// The requests that a peer may have in progress, counting each `borrow` until its `release`.
inline constexpr std::size_t max_open_requests = 256;

enum class message_type : std::uint8_t {
  open_window = 1,
  write_from_window,
  write_from_handle,
  read_to_window,
  read_to_handle,
  flush,
  borrow,
  release,
  // These have no reply.
  cancel,
  close_windows,
  close_handle,
  reply,
  handle_closed,
  clear,  // A request.
};

enum class reply_code : std::uint8_t { ok, denied, no_memory, failed, ipc_unavailable, not_exported, unregistered };

struct message_header {
  static constexpr std::size_t encoded_size = 26 + sizeof(cuda::ipc_handle);
  void fields(auto& archive) {
    archive(type, code, id, grant, offset);
    for (std::byte& byte : handle.bytes) archive(byte);
  }

  message_type type{};
  reply_code code = reply_code::ok;
  std::uint64_t id = 0;  ///< Of a request. A `release`, a `cancel` and a reply repeat it. A `close_handle` has 1 to get
                         ///< `handle_closed`.
  grant_id grant = grant_id::none;
  std::uint64_t offset =
      0;  ///< A `borrow` has the end of its range, and its reply the grant's offset in `handle`.
          ///< The reply to a write has 1 if its copy has started, and that to `open_window` its size.
  cuda::ipc_handle handle{};
};

/// Any number of these follow the header of a write or a read. A failed reply has an error text instead.
struct range_entry {
  static constexpr std::size_t encoded_size = 20;
  static constexpr std::size_t max_size = std::size_t{1} << 31U;
  void fields(auto& archive) { archive(grant_offset, buffer_offset, size); }

  std::uint64_t grant_offset = 0;
  std::uint64_t buffer_offset = 0;  ///< In the window, or in the allocation of the handle.
  std::uint32_t size = 0;
};

}  // namespace weft::detail::device
