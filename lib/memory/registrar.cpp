#include "memory/registrar.hpp"

#include <weft/detail/node_allocator.hpp>

#include <algorithm>
#include <atomic>
#include <limits>

#include "base/format.hpp"
#include "engine/engine.hpp"
#include "ofi/resources.hpp"

namespace weft::detail {
namespace {

std::uintptr_t get_start_address(segment memory) noexcept { return reinterpret_cast<std::uintptr_t>(memory.data()); }

// The total of all fabrics, since the limit is per process.
constinit std::atomic<std::uint64_t> pinned_bytes{0};

std::uint64_t query_pin_limit(const ofi::traits& traits) {
  constexpr std::uint64_t unlimited = std::numeric_limits<std::uint64_t>::max();
  return !traits.pins_memory() || ofi::is_exempt_from_memlock() ? unlimited
                                                                : ofi::get_memlock_limit().value_or(unlimited);
}

}  // namespace

ofi::access_flags to_purpose(remote_access rights) noexcept {
  const bool reads = (rights & remote_access::read) != remote_access::none;
  const bool writes = (rights & remote_access::write) != remote_access::none;
  return (reads ? ofi::access_flags::remote_read : ofi::access_flags{}) |
         (writes ? ofi::access_flags::remote_write : ofi::access_flags{});
}

class registrar::entry : public ofi::registration, public list_hook<entry> {
 public:
  entry(registrar& owner, segment memory, ofi::access_flags purpose, std::optional<int> cuda_device = std::nullopt)
      : registration(owner.scope_, memory, purpose, cuda_device), domain_(owner.domain_), is_on_device_(cuda_device) {
    owner.entries_.push_back(*this);
    add_registered_bytes(memory.size());
  }
  ~entry() { add_registered_bytes(-get_bytes().size()); }

 private:
  void add_registered_bytes(std::uint64_t delta) noexcept {
    domain_.registered_bytes += delta;
    if (domain_.get_traits().pins_memory() && !is_on_device_) pinned_bytes.fetch_add(delta, std::memory_order_relaxed);
  }

  domain& domain_;
  const bool is_on_device_;
};

registrar::registrar(domain& parent_domain, fid_ep* endpoint)
    : domain_(parent_domain),
      table_(parent_domain.get_engine().use_service<memory_table>()),
      scope_{&parent_domain.native_handle(), endpoint, parent_domain.get_traits(),
             parent_domain.get_info().domain_attr->mr_key_size},
      pin_limit_(query_pin_limit(parent_domain.get_traits())) {
  table_.registrars_.push_back(*this);
}

ofi::access_flags registrar::restrict_purpose(ofi::access_flags purpose) const noexcept {
  return domain_.allows_remote_access() ? purpose : ofi::access_flags::local;
}

shared_registration registrar::register_memory(segment memory, ofi::access_flags purpose) {
  return std::allocate_shared<entry>(node_allocator<>(), *this, memory, restrict_purpose(purpose));
}

const shared_registration& registrar::get_or_register(const persistent_memory& memory) {
  if (const auto existing = registrations_.find(&memory); existing != registrations_.end() && existing->second)
    return existing->second;
  if (memory.device && (domain_.get_info().caps & FI_HMEM) == 0) {
    throw failure(status::not_supported,
                  "the provider has no FI_HMEM, so only a channel, a stream, a call or an rdm_endpoint with "
                  "introductions can reach CUDA memory, by staging it");
  }
  const auto cuda_device = memory.device ? std::optional(memory.device->ordinal) : std::nullopt;
  auto registration = std::allocate_shared<entry>(node_allocator<>(), *this, memory.bytes,
                                                  restrict_purpose(memory.purpose), cuda_device);
  return registrations_[&memory] = std::move(registration);
}

rma_address registrar::expose(const persistent_memory& grant) {
  if (grant.bytes.empty()) return {};
  if (!registrations_.contains(&grant)) {
    if (auto region = find_region(grant.bytes, grant.purpose)) registrations_[&grant] = std::move(region);
  }
  return get_or_register(grant)->get_rma_address(grant.bytes.data());
}

shared_registration registrar::find_region(segment buffer, ofi::access_flags purpose) {
  if (purpose == ofi::access_flags::local && last_region_ && contains(last_region_->get_bytes(), buffer))
    return last_region_;
  const persistent_memory* region = table_.find_region(buffer, purpose);
  if (!region) return nullptr;
  if (const auto existing = registrations_.find(region); existing != registrations_.end())
    return last_region_ = existing->second;
  try {
    return get_or_register(*region);
  } catch (const failure& cause) {
    domain_.get_engine().log(log_level::warning, format_text("a memory region is not zero-copy on {}: {}",
                                                             domain_.get_info().domain_attr->name, cause.what()));
    return registrations_[region] = nullptr;
  }
}

bool registrar::can_pin(std::size_t size) const noexcept {
  return pinned_bytes.load(std::memory_order_relaxed) + size <= pin_limit_ / 4 * 3;
}

void registrar::close_all() noexcept {
  while (entry* registration = entries_.pop_front()) registration->close();
  last_region_.reset();
  registrations_.clear();
  unlink();
}

bool registrar::enforces_access() noexcept {
  if (!domain_.allows_remote_access()) return true;
  if (!get_traits().checks_remote_access) return false;
  try {
    if (!has_registration_cache_) has_registration_cache_ = ofi::caches_registrations(scope_);
  } catch (const std::exception&) {
    return false;
  }
  return !*has_registration_cache_;
}

void memory_table::add_region(const persistent_memory& region) {
  try {
    for (registrar& port : registrars_) {
      // A domain without remote access carries only TLS records, which are copies.
      const bool is_needed = port.domain_.allows_remote_access() &&
                             (port.get_traits().needs_local_registration || region.purpose != ofi::access_flags::local);
      if (is_needed && !region.device && port.domain_.is_in_use()) port.get_or_register(region);
    }
    if (region.device) devices_.add_memory(region.device);
    regions_.emplace(get_start_address(region.bytes), &region);
  } catch (...) {
    deregister(region);
    throw;
  }
  max_region_size_ = std::max(max_region_size_, region.bytes.size());
}

void memory_table::remove_region(const persistent_memory& region) noexcept {
  const auto [first, last] = regions_.equal_range(get_start_address(region.bytes));
  regions_.erase(std::find_if(first, last, [&](const auto& entry) { return entry.second == &region; }));
  if (regions_.empty()) max_region_size_ = 0;
  deregister(region);
}

void memory_table::deregister(const persistent_memory& memory) noexcept {
  if (memory.device) devices_.remove_memory(*memory.device);
  for (registrar& port : registrars_) {
    port.registrations_.erase(&memory);
    port.last_region_.reset();
  }
}

const persistent_memory* memory_table::find_region(segment buffer, ofi::access_flags purpose) const noexcept {
  const std::uintptr_t end = get_start_address(buffer) + buffer.size();
  // Regions may overlap, so the one with the nearest start address may not contain `buffer`.
  for (auto next = regions_.upper_bound(get_start_address(buffer)); next != regions_.begin();) {
    const auto& [start, region] = *--next;
    if (end - start <= region->bytes.size() && includes(region->purpose, purpose)) return region;
    if (end - start > max_region_size_) break;
  }
  return nullptr;
}

}  // namespace weft::detail
