#include "stress/strict_nic/provider/memory.hpp"

#include <rdma/fi_errno.h>

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <unordered_map>

#include "stress/strict_nic/provider/device_memory.hpp"
#include "stress/strict_nic/provider/emulated_provider.hpp"
#include "stress/strict_nic/provider/late_writes.hpp"
#include "stress/strict_nic/provider/rules.hpp"

namespace weft::test::strict_nic {
namespace {

struct region_table {
  std::unordered_map<const void*, region_reference> by_descriptor;  // The descriptor is the fid_mr.
  std::unordered_map<std::uint64_t, const region*> by_key;
  std::uint64_t last_provider_key = 0;
  std::size_t remote_count = 0;
};

region_table& get_regions() { return get_singleton<region_table>(); }

void check_mapped(const region& memory) {
  const std::uintptr_t page = memory.start - memory.start % static_cast<std::uintptr_t>(::getpagesize());
  if (::msync(reinterpret_cast<void*>(page), memory.start + memory.size - page, MS_ASYNC) != 0) {
    report_violation("registered memory is not mapped");
  }
}

int close_region(fid* object) {
  const global_lock lock;
  const auto entry = get_regions().by_descriptor.extract(object);
  const region& memory = *entry.mapped();
  get_regions().by_key.erase(memory.key);
  if (entry.mapped().use_count() > 1) report_violation("memory is deregistered while a post still uses it");
  if (get_rules().has_mr_mode(FI_MR_ALLOCATED | FI_MR_MMU_NOTIFY)) check_mapped(memory);
  late_writes::apply_all_for_region(memory);
  return memory.owner_domain->caches_keys ? 0 : memory.base_ops.real->close(object);
}

int bind_region(fid* object, fid* endpoint, std::uint64_t /*flags*/) {
  const global_lock lock;
  if (!get_rules().has_mr_mode(FI_MR_ENDPOINT)) return -FI_ENOSYS;
  region::from_fid(object).bound_to = endpoint;
  return 0;
}

int control_region(fid* object, int command, void* /*argument*/) {
  const global_lock lock;
  region& memory = region::from_fid(object);
  if (command == FI_REFRESH && get_rules().has_mr_mode(FI_MR_MMU_NOTIFY)) {
    memory.refreshed = true;
    return 0;
  }
  if (command != FI_ENABLE || memory.bound_to == nullptr) return -FI_ENOSYS;
  memory.enabled = true;
  reinterpret_cast<fid_mr*>(object)->key = memory.key;
  return 0;
}

int reserve_key(std::uint64_t key) {
  memory_requirements& required = get_rules().memory;
  if (required.key_size < sizeof key && key >> (8 * required.key_size) != 0) return -FI_EKEYREJECTED;
  if (get_regions().by_key.contains(key) || required.taken_keys-- > 0) return -FI_ENOKEY;
  get_rules().requested_keys.push_back(key);
  return 0;
}

/// `alias` is where tcp accesses the memory.
int open_region(fid* parent, const void* start, const void* alias, std::size_t size, std::uint64_t access,
                std::uint64_t offset, std::uint64_t key, std::uint64_t flags, fid_mr** opened, void* context) {
  if (get_rules().has_mr_mode(FI_MR_PROV_KEY)) {
    key = get_emulated_provider() ? make_key_from_address(start) : ++get_regions().last_provider_key;
  } else if (const int error = reserve_key(key); error != 0) {
    return error;
  }
  const domain& owner_domain = domain::from_fid(parent);
  if (owner_domain.caches_keys) access |= FI_REMOTE_READ | FI_REMOTE_WRITE;
  // tcp adds a registration's offset to the address of each remote access.
  const auto alias_offset = reinterpret_cast<std::uintptr_t>(alias) - reinterpret_cast<std::uintptr_t>(start);
  const int result =
      owner_domain.mr_ops.real->reg(parent, alias, size, access, offset + alias_offset, key, flags, opened, context);
  if (result != 0) return result;

  const auto memory = std::make_shared<region>();
  memory->owner_domain = &owner_domain;
  memory->start = reinterpret_cast<std::uintptr_t>(start);
  memory->size = size;
  memory->alias_offset = alias_offset;
  memory->access = access;
  memory->key = key;
  if ((access & (FI_REMOTE_READ | FI_REMOTE_WRITE)) != 0) ++get_regions().remote_count;
  get_regions().by_descriptor[*opened] = memory;
  get_regions().by_key[key] = memory.get();
  if (get_rules().has_mr_mode(FI_MR_ALLOCATED)) check_mapped(*memory);
  (*opened)->mem_desc = *opened;
  if (get_rules().has_mr_mode(FI_MR_ENDPOINT)) (*opened)->key = FI_KEY_NOTAVAIL;
  fi_ops& base_ops = memory->base_ops.apply((*opened)->fid.ops);
  base_ops.close = close_region;
  base_ops.bind = bind_region;
  base_ops.control = control_region;
  return 0;
}

}  // namespace

const char* region::get_access_error(std::uintptr_t first, std::size_t count, std::uint64_t required_access) const {
  if (first < start || count > size || first - start > size - count) return "is outside its registration";
  if ((access & required_access) != required_access) return "is registered without the access bit for this use";
  if (!enabled && get_rules().has_mr_mode(FI_MR_ENDPOINT)) return "is used before fi_mr_enable";
  if (!refreshed && get_rules().has_mr_mode(FI_MR_MMU_NOTIFY)) return "is used before fi_mr_refresh";
  return nullptr;
}

region_reference find_region_by_descriptor(const void* descriptor) {
  const auto found = get_regions().by_descriptor.find(descriptor);
  return found != get_regions().by_descriptor.end() ? found->second : nullptr;
}

const region* find_region_by_key(std::uint64_t key) {
  const auto found = get_regions().by_key.find(key);
  return found != get_regions().by_key.end() ? found->second : nullptr;
}

bool has_bound_memory(const fid& endpoint) {
  return get_rules().has_mr_mode(FI_MR_ENDPOINT) && std::ranges::any_of(get_regions().by_key, [&](const auto& entry) {
           return entry.second->bound_to == &endpoint;
         });
}

int register_memory(fid* parent, const void* start, std::size_t size, std::uint64_t access, std::uint64_t offset,
                    std::uint64_t key, std::uint64_t flags, fid_mr** opened, void* context) {
  const global_lock lock;
  if (!map_device_range(start, size))
    return open_region(parent, start, start, size, access, offset, key, flags, opened, context);
  report_violation("device memory is registered without FI_HMEM_CUDA");
  return -FI_EFAULT;
}

int register_with_attributes(fid* parent, const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** opened) {
  if (attributes->iov_count != 1) return -FI_EINVAL;
  const auto [start, size] = *attributes->mr_iov;
  if (attributes->iface == FI_HMEM_SYSTEM) {
    return register_memory(parent, start, size, attributes->access, attributes->offset, attributes->requested_key,
                           flags, opened, attributes->context);
  }
  if (attributes->iface != FI_HMEM_CUDA || !domain::from_fid(parent).has_hmem) return -FI_ENOSYS;
  const global_lock lock;
  find_test_driver();
  const void* const alias = map_device_range(start, size);
  if (!alias || rejects_device_registration()) return -FI_EINVAL;
  return open_region(parent, start, alias, size, attributes->access, attributes->offset, attributes->requested_key,
                     flags, opened, attributes->context);
}

std::size_t get_remote_registration_count() {
  const global_lock lock;
  return get_regions().remote_count;
}

std::size_t get_open_registration_count() {
  const global_lock lock;
  return get_regions().by_descriptor.size();
}

}  // namespace weft::test::strict_nic
