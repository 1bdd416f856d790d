#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <boost/asio/buffer.hpp>

#include <cstdint>
#include <memory>

namespace weft {

/// What a `subscriber` receives. Copies share the payload. A publication may outlive its subscriber, and may be
/// destroyed on any thread.
struct publication {
  /// The topic that it was published on.
  std::uint64_t topic = 0;
  /// The published bytes, which are read-only and aligned to 8 bytes.
  boost::asio::const_buffer payload;
  /// How many of this subscriber's publications were dropped between the previous one and this one.
  std::uint64_t dropped_count = 0;
  /// Whether the connection was lost since the previous publication, so that an unknown number may be missing.
  bool is_first_after_reconnect = false;
  /// Keeps `payload` valid. That retains the publisher's `lease`, or the batch of up to 128 KiB that a small
  /// publication arrived in.
  std::shared_ptr<const void> owner;
};

}  // namespace weft
