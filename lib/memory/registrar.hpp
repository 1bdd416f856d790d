#pragma once

#include <weft/detail/core/ticket_fields.hpp>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>

#include "base/bytes.hpp"
#include "base/list.hpp"
#include "engine/domain.hpp"
#include "memory/address_space.hpp"
#include "memory/device_table.hpp"
#include "ofi/registration.hpp"

namespace weft::detail {

class engine;
class memory_table;

/// Shared with the transfers that use it, so that it outlives them.
using shared_registration = std::shared_ptr<const ofi::registration>;

/// A region or a grant: memory that is registered on each port on first use.
struct persistent_memory {
  segment bytes;
  ofi::access_flags purpose = ofi::access_flags::local;
  grant_id grant = grant_id::none;
  /// For a region: what its pages allowed when it was created.
  bool is_readable = false;
  bool is_writable = false;
  std::shared_ptr<const device_memory> device{};  ///< Null for host memory.
};

/// Converts a peer's rights to registration access bits.
ofi::access_flags to_purpose(remote_access rights) noexcept;

/// The registrations of one domain, or of one endpoint if the provider binds memory to endpoints.
class registrar : public list_hook<registrar> {
 public:
  explicit registrar(domain& parent_domain, fid_ep* endpoint = nullptr);

  [[nodiscard]] const ofi::traits& get_traits() const noexcept { return scope_.traits; }

  /// Creates a registration that only the caller owns. Throws `failure`.
  shared_registration register_memory(segment memory, ofi::access_flags purpose);

  /// Returns the remote address of `grant`. Uses a region with sufficient rights, or else a dedicated registration,
  /// which lasts until `memory_table::deregister`. Throws `failure`.
  rma_address expose(const persistent_memory& grant);

  /// The registration of a region that contains `buffer` and allows `purpose`, or null.
  shared_registration find_region(segment buffer, ofi::access_flags purpose = ofi::access_flags::local);
  [[nodiscard]] inline bool has_regions() const noexcept;
  [[nodiscard]] inline const address_space& get_address_space() const noexcept;
  [[nodiscard]] inline device_table& get_devices() const noexcept;

  /// The number of bytes that the process may pin.
  [[nodiscard]] std::uint64_t get_pin_limit() const noexcept { return pin_limit_; }
  /// Whether the process can pin `size` more bytes, and still have enough for new connections.
  [[nodiscard]] bool can_pin(std::size_t size) const noexcept;

  /// Whether the provider enforces the rights and lifetime of a registration.
  bool enforces_access() noexcept;

  /// Closes every registration, even those still referenced. Memory bound to an endpoint must be closed before it.
  void close_all() noexcept;

  /// Incremented on each release of memory by a transfer. Blocked transfers retry when it changes.
  std::uint64_t release_count = 0;

 private:
  friend memory_table;
  class entry;

  const shared_registration& get_or_register(const persistent_memory& memory);
  [[nodiscard]] ofi::access_flags restrict_purpose(ofi::access_flags purpose) const noexcept;

  domain& domain_;
  memory_table& table_;
  ofi::registration_scope scope_;
  std::uint64_t pin_limit_;
  std::optional<bool> has_registration_cache_;
  list<entry, entry> entries_;
  // An entry is null if registering its region failed.
  std::unordered_map<const persistent_memory*, shared_registration> registrations_;
  shared_registration last_region_;
};

/// A fabric's regions and registrars.
class memory_table {
 public:
  explicit memory_table(engine& /*owner*/) {}

  /// Registers `region` immediately on the ports that are in use. Throws `failure`.
  void add_region(const persistent_memory& region);
  void remove_region(const persistent_memory& region) noexcept;

  /// Releases the registrations of `memory` on every port. Transfers that use one keep it alive.
  void deregister(const persistent_memory& memory) noexcept;

  /// A region that contains `buffer` and allows `purpose`, or null.
  [[nodiscard]] const persistent_memory* find_region(segment buffer, ofi::access_flags purpose) const noexcept;

  [[nodiscard]] address_space& get_address_space() noexcept { return address_space_; }
  [[nodiscard]] device_table& get_devices() noexcept { return devices_; }

 private:
  friend registrar;

  address_space address_space_;
  device_table devices_;
  list<registrar, registrar> registrars_;
  std::multimap<std::uintptr_t, const persistent_memory*> regions_;
  std::size_t max_region_size_ = 0;
};

inline bool registrar::has_regions() const noexcept { return table_.max_region_size_ > 0; }
inline const address_space& registrar::get_address_space() const noexcept { return table_.address_space_; }
inline device_table& registrar::get_devices() const noexcept { return table_.devices_; }

}  // namespace weft::detail
