#pragma once

#include <algorithm>
#include <vector>

#include "memory/grant_view.hpp"

namespace weft::fuzz {

/// The memory that a peer may access: a writable block under key 0, and a read-only one under every other key.
class granted_memory {
 public:
  explicit granted_memory(std::size_t writable_size) : writable_(writable_size) {}

  detail::grant_view find(std::uint64_t key) {
    return key == 0 ? detail::grant_view{writable_, remote_access::read_write}
                    : detail::grant_view{read_only_, remote_access::read};
  }

  [[nodiscard]] bool is_read_only_intact() const {
    return std::ranges::count(read_only_, filler) == std::ssize(read_only_);
  }

 private:
  static constexpr std::byte filler{7};

  std::vector<std::byte> writable_;
  std::vector<std::byte> read_only_ = std::vector<std::byte>(100, filler);
};

}  // namespace weft::fuzz
