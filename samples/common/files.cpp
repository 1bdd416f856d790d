#include "common/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <stdexcept>
#include <string_view>
#include <system_error>
#include <utility>

#include "common/output.hpp"

namespace fs = std::filesystem;

namespace sample {
namespace {

[[noreturn]] void throw_file_error(std::string_view action, const fs::path& path, std::string_view reason) {
  throw file_error(format_text("cannot {} {}: {}", action, path.string(), reason));
}

[[noreturn]] void throw_file_error(std::string_view action, const fs::path& path) {
  throw_file_error(action, path, std::generic_category().message(errno));
}

bool is_special(const fs::path& path) { return fs::exists(path) && !fs::is_regular_file(path); }

fs::path make_partial_path(const fs::path& path) {
  constexpr std::size_t max_prefix_length = 200;
  const std::string name = path.filename().string().substr(0, max_prefix_length);
  return path.parent_path() / format_text("{}.partial-{}", name, ::getpid());
}

fs::path get_directory(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

// An unprivileged process can name an unnamed file only through this directory.
constexpr const char* descriptor_directory = "/proc/self/fd";

}  // namespace

input_file::input_file(fs::path path) : path_(std::move(path)) {
  if (is_special(path_)) throw_file_error("read", path_, "it is not a regular file");
  file_.reset(std::fopen(path_.c_str(), "rb"));
  if (!file_) throw_file_error("read", path_);
  size_ = fs::file_size(path_);
}

void input_file::read(std::span<std::byte> bytes) {
  if (std::fread(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size()) return;
  if (std::feof(file_.get()) != 0)
    throw_file_error("read", path_, format_text("it was truncated after it was opened with size {}", size_));
  throw_file_error("read", path_);
}

output_file::output_file(fs::path path) : path_(std::move(path)), partial_path_(make_partial_path(path_)) {
  if (is_special(path_)) throw_file_error("write", path_, "it is not a regular file");
  struct stat old_status{};
  const bool replaces_file = ::stat(path_.c_str(), &old_status) == 0;
  // Mode 0600 until fchmod, so that users without access to the replaced file cannot open this one.
  const mode_t mode = replaces_file ? 0600 : 0666;
  int descriptor = ::access(descriptor_directory, F_OK) == 0
                       ? ::open(get_directory(path_).c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode)
                       : -1;
  is_unnamed_ = descriptor >= 0;
  if (!is_unnamed_) descriptor = ::open(partial_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor >= 0) file_.reset(::fdopen(descriptor, "wb"));
  if (!file_) throw_file_error("write", partial_path_);
  if (!replaces_file) return;
  const bool has_same_group = ::fchown(descriptor, static_cast<uid_t>(-1), old_status.st_gid) == 0;
  ::fchmod(descriptor, old_status.st_mode & (has_same_group ? 0777U : 0707U));  // Some file systems have no modes.
}

output_file::~output_file() {
  std::error_code ignored;
  fs::remove(partial_path_, ignored);
}

void output_file::require_free_space(std::uint64_t size) const {
  const std::uint64_t free_bytes = fs::space(get_directory(path_)).available;
  if (size > free_bytes)
    throw_file_error("write", path_, format_text("size {} exceeds the {} bytes that are free", size, free_bytes));
}

void output_file::write(std::span<const std::byte> bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) throw_file_error("write", path_);
}

void output_file::commit() {
  if (std::fflush(file_.get()) != 0 || ::fsync(::fileno(file_.get())) != 0) throw_file_error("write", path_);
  // A link cannot replace a file, so the file first gets its partial name.
  const std::string link_source = format_text("{}/{}", descriptor_directory, ::fileno(file_.get()));
  if (is_unnamed_ && ::linkat(AT_FDCWD, link_source.c_str(), AT_FDCWD, partial_path_.c_str(), AT_SYMLINK_FOLLOW) != 0)
    throw_file_error("write", partial_path_);
  if (std::rename(partial_path_.c_str(), path_.c_str()) != 0) throw_file_error("write", path_);
}

}  // namespace sample
