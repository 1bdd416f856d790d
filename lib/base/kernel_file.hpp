#pragma once

#include <array>
#include <filesystem>
#include <fstream>

namespace weft::detail {

/// Reads a file in /proc or /sys through an inline buffer. A default `std::ifstream` allocates 8 KiB, and that
/// allocation must not fail in the event loop.
class kernel_file {
 public:
  explicit kernel_file(const std::filesystem::path& path) {
    stream_.rdbuf()->pubsetbuf(buffer_.data(), std::ssize(buffer_));
    stream_.open(path);
  }

  std::istream& get_stream() noexcept { return stream_; }

 private:
  std::array<char, 1024> buffer_{};
  std::ifstream stream_;
};

}  // namespace weft::detail
