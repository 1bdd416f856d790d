#include "memory/pool_memory.hpp"

#include <fcntl.h>
#include <pthread.h>

#include <array>
#include <mutex>

#include "base/format.hpp"
#include "base/memory_file.hpp"
#include "engine/engine.hpp"
#include "memory/registrar.hpp"
#include "ofi/resources.hpp"

namespace weft::detail {
namespace {

/// The pools of all fabrics that have a file.
struct process_pools {
  std::mutex mutex;  // Never held together with a fabric's lock, and held across `fork`.
  list<pool_memory, pool_memory> pools;
};

// Never destroyed, since a pool may have static storage duration.
process_pools& get_process_pools() {
  alignas(process_pools) static std::array<std::byte, sizeof(process_pools)> storage;
  static process_pools& instance = *new (storage.data()) process_pools;
  return instance;
}

}  // namespace

// The private mapping comes first, because the kernel does not check the size of a memfd against the available memory.
pool_memory::pool_memory(engine& owner, std::size_t size, remote_access rights) : engine_(owner), pages_(size) {
  try {
    if ((rights & remote_access::read) != remote_access::none && owner.allows_shared_memory()) move_to_file();
  } catch (const failure& cause) {
    const engine::guard lock(engine_);
    engine_.log(log_level::info,
                format_text("peers on this host cannot map a pool of {}: {}", format_byte_count(size), cause.what()));
  }
  process_pools& all_pools = get_process_pools();
  {
    const engine::guard lock(engine_);
    engine_.use_service<pool_table>().add_pool(*this);
  }
  if (!file_) return;
  register_fork_handlers();
  const std::scoped_lock lock(all_pools.mutex);
  all_pools.pools.append(*this);
}

pool_memory::~pool_memory() {
  {
    const std::scoped_lock lock(get_process_pools().mutex);
    unlink();
  }
  const engine::guard lock(engine_);
  engine_.use_service<pool_table>().remove_pool(*this);
  while (observer* pool_observer = observers_.pop_front()) {
    if (file_) pool_observer->on_pool_destroyed();
  }
}

// After the seal, this mapping is the only way to write to the file, whichever way a process opens it.
void pool_memory::move_to_file() {
  if (!ofi::has_spare_descriptors())
    throw failure(status{EMFILE}, "this process uses more than half of its descriptors (ulimit -n)");
  descriptor file = create_memory_file("weft-pool", get_bytes().size());
  mapped_pages shared_pages(file, get_bytes().size());
  seal_memory_file(file, F_SEAL_FUTURE_WRITE);
  pages_ = std::move(shared_pages);
  file_ = std::move(file);
}

// A child would otherwise share the blocks with its parent, although each has its own free list.
void pool_memory::register_fork_handlers() {
  const auto before_fork = [] {
    get_process_pools().mutex.lock();
    for (pool_memory& memory : get_process_pools().pools) memory.take_snapshot();
  };
  const auto resume_parent = [] {
    for (pool_memory& memory : get_process_pools().pools) memory.snapshot_.reset();
    get_process_pools().mutex.unlock();
  };
  const auto start_child = [] {
    while (pool_memory* memory = get_process_pools().pools.pop_front()) memory->make_private();
    get_process_pools().mutex.unlock();
  };
  [[maybe_unused]] static const int result = ::pthread_atfork(before_fork, resume_parent, start_child);
}

// Runs in the parent, which may overwrite the blocks before the child starts. Unallocated pages are not copied.
void pool_memory::take_snapshot() noexcept {
  try {
    snapshot_.emplace(get_bytes().size());
  } catch (const std::exception&) {
    return;
  }
  for (off_t start = 0; (start = ::lseek(file_.get(), start, SEEK_DATA)) >= 0;) {
    const off_t end = ::lseek(file_.get(), start, SEEK_HOLE);
    if (end <= start) break;
    std::memcpy(snapshot_->get_bytes().data() + start, get_bytes().data() + start,
                static_cast<std::size_t>(end - start));
    start = end;
  }
}

// Without a snapshot, the child sees the parent's later writes in the pages that it has not written itself.
void pool_memory::make_private() noexcept {
  std::byte* const address = get_bytes().data();
  const std::size_t size = get_bytes().size();
  if (!snapshot_ ||
      ::mremap(snapshot_->get_bytes().data(), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, address) == MAP_FAILED) {
    std::ignore =
        ::mmap(address, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file_.get(), 0);
  }
  snapshot_.reset();
  file_ = {};
}

pool_table::pool_table(engine& owner) : addresses_(owner.use_service<memory_table>().get_address_space()) {}

void pool_table::add_pool(pool_memory& memory) {
  const auto entry = pools_.emplace(memory.get_bytes().data(), &memory).first;
  try {
    addresses_.add_owned_mapping(memory.get_bytes());
  } catch (const std::bad_alloc&) {
    pools_.erase(entry);
    throw;
  }
}

void pool_table::remove_pool(const pool_memory& memory) noexcept {
  pools_.erase(memory.get_bytes().data());
  addresses_.remove_owned_mapping(memory.get_bytes());
}

pool_memory* pool_table::find_shared(const_segment bytes) const noexcept {
  const auto nearest = pools_.lower_bound(bytes.data());
  if (nearest == pools_.end()) return nullptr;
  pool_memory* const memory = nearest->second;
  return memory->get_file() && contains(memory->get_bytes(), bytes) ? memory : nullptr;
}

}  // namespace weft::detail
