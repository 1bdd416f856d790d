#include "base/memory_file.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/text.hpp"

namespace weft::detail {

descriptor create_memory_file(const char* name, std::size_t size) {
  // Exceeding RLIMIT_FSIZE raises SIGXFSZ.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size) {
    throw failure(status{EFBIG}, "ulimit -f is below the memfd size of " + format_byte_count(size));
  }
  descriptor file(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(size)) != 0)
    throw make_system_failure("cannot create a memfd");
  return file;
}

void seal_memory_file(const descriptor& file, int extra_seals) {
  if (::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL | extra_seals) != 0)
    throw make_system_failure("cannot seal a memfd");
}

// A file that can shrink, or whose huge pages can run out, would let the peer cause a SIGBUS.
std::optional<memory_file_status> query_sealed_file(const descriptor& file, int extra_seals) noexcept {
  constexpr std::size_t stat_block_size = 512;
  const int required_seals = F_SEAL_SHRINK | extra_seals;
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  struct stat file_status{};
  struct statfs file_system{};
  if (seals < 0 || (seals & required_seals) != required_seals || ::fstat(file.get(), &file_status) != 0 ||
      ::fstatfs(file.get(), &file_system) != 0 || file_system.f_type != TMPFS_MAGIC) {
    return std::nullopt;
  }
  return memory_file_status{static_cast<std::size_t>(file_status.st_size),
                            static_cast<std::size_t>(file_status.st_blocks) * stat_block_size};
}

}  // namespace weft::detail
