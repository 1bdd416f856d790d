#pragma once

#include <fcntl.h>

#include <filesystem>
#include <fstream>
#include <functional>

#include "features/shared_memory/local_loop.hpp"
#include "transport/shm/pool_exchange.hpp"

namespace weft::test {

/// The start addresses of this process's read-only mappings of pools.
inline std::vector<std::byte*> get_pool_mappings() {
  std::vector<std::byte*> addresses;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.contains("memfd:weft-pool") && line.contains(" r--s "))
      addresses.push_back(reinterpret_cast<std::byte*>(std::stoull(line, nullptr, 16)));
  }
  return addresses;
}

/// The highest descriptor for which `predicate(fd, target of its link in /proc)` is true, or -1.
inline int find_descriptor(const std::function<bool(int, const std::string&)>& predicate) {
  int result = -1;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    if (predicate(fd, std::filesystem::read_symlink(entry))) result = std::max(result, fd);
  }
  return result;
}

inline int find_pool_descriptor() {
  return find_descriptor([](int /*fd*/, const std::string& target) { return target.contains("memfd:weft-pool"); });
}

inline detail::descriptor make_pool_file(std::size_t size) {
  detail::descriptor file = detail::create_memory_file("test", size);
  detail::seal_memory_file(file, F_SEAL_FUTURE_WRITE);
  return file;
}

/// The only block of a new pool, filled with `make_long_pattern`. The pool is destroyed with the lease.
inline lease make_pool_block(const fabric& owner, remote_access rights = remote_access::read,
                             std::size_t size = large_message_size) {
  lease block = buffer_pool(owner, 1, size, rights).try_acquire();
  asio::buffer_copy(block.buffer(), asio::buffer(make_long_pattern(size)));
  return block;
}

class MappedPool : public testing::Test, public local_loop {
 protected:
  /// Puts `source` from `client` into a string of `server`. Returns how often each byte was copied.
  std::uint64_t count_put_copies(asio::const_buffer source) {
    const std::uint64_t initial_bytes = fabric.stats().traffic.bytes_copied;
    std::string destination(source.size(), '\0');
    grant exported = server.expose(asio::buffer(destination), remote_access::write);
    wait_for_result(client.async_put(source, exported.ticket(), 0, as_pending));
    EXPECT_TRUE(destination == to_text(source));
    wait_for_result(exported.async_revoke(as_pending));
    return (fabric.stats().traffic.bytes_copied - initial_bytes) / source.size();
  }

  connected_pair<channel> channels = make_channel_pair({.peer_timeout = 0s});
  channel& client = channels.client;
  channel& server = channels.server;
};

}  // namespace weft::test
