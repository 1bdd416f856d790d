// Channels with no provider named, which move to shared memory.

#pragma once

#include <fstream>
#include <sstream>

#include "support/channels.hpp"

namespace weft::test {

/// A loop whose fabric has a log, and by default names no provider.
class local_loop : public log_capture, public channel_loop {
 public:
  explicit local_loop(const std::string& name = {}, bool shared_memory = true)
      : channel_loop(make_local_options(name, shared_memory)) {}

  void wait_for_log(std::string_view substring) {
    run_until([&] { return log_contains(substring); });
  }

 private:
  fabric_options make_local_options(const std::string& name, bool shared_memory) {
    fabric_options options = log_capture::make_options();
    options.provider = name;
    options.shared_memory = shared_memory;
    return options;
  }
};

/// One end's mapping of a channel's memory.
struct link_mapping {
  std::byte* start = nullptr;
  std::size_t rss_bytes = 0;
};

inline std::vector<link_mapping> get_link_mappings() {
  std::vector<link_mapping> mappings;
  std::ifstream maps("/proc/self/smaps");
  bool is_link = false;
  for (std::string line; std::getline(maps, line);) {
    if (line.contains("memfd:weft-channel")) {
      mappings.push_back({reinterpret_cast<std::byte*>(std::stoull(line, nullptr, 16))});
      is_link = true;
    } else if (line.starts_with("Rss:") && std::exchange(is_link, false)) {
      mappings.back().rss_bytes = std::stoull(line.substr(4)) * 1024;
    }
  }
  return mappings;
}

}  // namespace weft::test
