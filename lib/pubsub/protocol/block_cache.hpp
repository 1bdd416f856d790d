#pragma once

#include <map>
#include <mutex>

#include "pubsub/protocol/frames.hpp"

namespace weft::detail::pubsub {

/// Allocates the memory of publications. It keeps freed blocks, because `malloc` returns large ones to the kernel, and
/// faulting one in again costs more than the copy that fills it. Thread-safe, and a block may outlive the cache.
class block_cache {
 public:
  static constexpr std::size_t max_cached_bytes = std::size_t{32} << 20U;

  /// Returns uninitialised memory. Throws `std::bad_alloc`.
  shared_bytes allocate(std::size_t size);

 private:
  struct free_blocks {
    std::mutex mutex;
    std::multimap<std::size_t, std::unique_ptr<std::byte[]>> by_size;
    std::size_t total_size = 0;
  };

  std::shared_ptr<free_blocks> free_ = std::make_shared<free_blocks>();
};

}  // namespace weft::detail::pubsub
