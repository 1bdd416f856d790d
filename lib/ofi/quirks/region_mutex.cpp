#include "ofi/quirks/region_mutex.hpp"

#include <weft/detail/core/status.hpp>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace weft::detail::ofi {
namespace {

constexpr std::uint64_t region_mutex_magic = 0x3165'7461'6774'6677;  // "wftgate1"

[[noreturn]] void throw_map_error(int error) {
  throw failure(status{error}, "cannot map the file of a shared-memory endpoint: " + describe(status{error}));
}

off_t get_page_size() noexcept { return ::sysconf(_SC_PAGESIZE); }

off_t get_file_size(int fd) {
  struct stat file_status{};
  if (::fstat(fd, &file_status) != 0) throw_map_error(errno);
  return file_status.st_size;
}

void* map_mutex(int fd, off_t offset) {
  void* page = ::mmap(nullptr, sizeof(region_mutex), PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
  if (page == MAP_FAILED) throw_map_error(errno);
  return page;
}

}  // namespace

void region_mutex::unmap_deleter::operator()(region_mutex* mutex) const noexcept { ::munmap(mutex, sizeof *mutex); }

region_mutex::region_mutex(const owner_identity& owner) noexcept : owner_(owner) {
  pthread_mutexattr_t attributes;
  ::pthread_mutexattr_init(&attributes);
  ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  ::pthread_mutex_init(&mutex_, &attributes);
  ::pthread_mutexattr_destroy(&attributes);
  magic_ = region_mutex_magic;
}

region_mutex::pointer region_mutex::create_in_file(int fd, const owner_identity& owner) {
  const off_t offset = (get_file_size(fd) + get_page_size() - 1) / get_page_size() * get_page_size();
  if (const int error = ::posix_fallocate(fd, offset, get_page_size()); error != 0) throw_map_error(error);
  return pointer(new (map_mutex(fd, offset)) region_mutex(owner));
}

region_mutex::pointer region_mutex::open_in_file(int fd) {
  const off_t size = get_file_size(fd);
  if (size == 0 || size % get_page_size() != 0) return nullptr;
  pointer mutex(static_cast<region_mutex*>(map_mutex(fd, size - get_page_size())));
  return mutex->magic_ == region_mutex_magic ? std::move(mutex) : nullptr;
}

bool region_mutex::retry_lock(int result) noexcept {
  constexpr int max_attempts = 2000;
  for (int attempt = 0; result == EBUSY && attempt < max_attempts; ++attempt) result = ::pthread_mutex_trylock(&mutex_);
  if (result == EOWNERDEAD) {
    poisoned_ = true;
    ::pthread_mutex_consistent(&mutex_);
  } else if (result != 0) {
    return false;
  }
  if (!is_poisoned()) return true;
  unlock();
  return false;
}

}  // namespace weft::detail::ofi
