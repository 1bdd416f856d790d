// Sequential whole-file I/O. Errors throw `file_error`, whose message contains the path.

#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <stdexcept>

namespace sample {

struct file_error : std::runtime_error {
  using runtime_error::runtime_error;
};

struct file_closer {
  void operator()(std::FILE* file) const noexcept { std::fclose(file); }
};
using file_handle = std::unique_ptr<std::FILE, file_closer>;

/// A regular file, read from start to end.
class input_file {
 public:
  explicit input_file(std::filesystem::path path);

  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }

  /// Fills all of `bytes`.
  void read(std::span<std::byte> bytes);

 private:
  std::filesystem::path path_;
  file_handle file_;
  std::uint64_t size_ = 0;
};

/// An atomically replaced file, which inherits the permissions of the file that it replaces. It has no name until
/// `commit`. On a file system without `O_TMPFILE` it is NAME.partial-PID, which the destructor removes.
class output_file {
 public:
  explicit output_file(std::filesystem::path path);
  output_file(const output_file&) = delete;
  output_file& operator=(const output_file&) = delete;
  ~output_file();

  /// Throws unless the file system has `size` bytes available.
  void require_free_space(std::uint64_t size) const;

  void write(std::span<const std::byte> bytes);

  /// Syncs the data to disk, then renames the file to its final path, replacing any existing file.
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_path_;
  file_handle file_;
  bool is_unnamed_ = false;
};

}  // namespace sample
