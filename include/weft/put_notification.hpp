#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <cstddef>
#include <cstdint>

namespace weft {

/// A number that a put carries. The owner of the grant receives it from `grant::async_wait_notification`, when all of
/// that put's data is in its memory.
struct put_notification {
  std::uint64_t value = 0;
};

/// While a grant has this many unread notifications, puts with a notification wait. If several connections notify one
/// grant, each can add fewer than 192 more.
inline constexpr std::size_t max_unread_notifications = 1024;

}  // namespace weft
