// Registrations, and the rules of each mr_mode.

#pragma once

#include <rdma/fi_domain.h>

#include <memory>

#include "stress/strict_nic/provider/domain.hpp"

namespace weft::test::strict_nic {

struct region : interposer<region> {
  /// Returns why `count` bytes at `first` cannot be used with `required_access`, or null if they can.
  [[nodiscard]] const char* get_access_error(std::uintptr_t first, std::size_t count,
                                             std::uint64_t required_access) const;

  const domain* owner_domain = nullptr;
  std::uintptr_t start = 0;
  std::size_t size = 0;
  std::uintptr_t alias_offset = 0;  ///< Added to an address of device memory, it gives the one that tcp can access.
  std::uint64_t access = 0;
  std::uint64_t key = 0;
  const fid* bound_to = nullptr;
  bool enabled = false;
  bool refreshed = false;
};

/// A region is in use while any such reference exists.
using region_reference = std::shared_ptr<const region>;

/// Both return null unless the region is open.
region_reference find_region_by_descriptor(const void* descriptor);
const region* find_region_by_key(std::uint64_t key);

bool has_bound_memory(const fid& endpoint);

int register_memory(fid* parent, const void* start, std::size_t size, std::uint64_t access, std::uint64_t offset,
                    std::uint64_t key, std::uint64_t flags, fid_mr** opened, void* context);
int register_with_attributes(fid* parent, const fi_mr_attr* attributes, std::uint64_t flags, fid_mr** opened);

}  // namespace weft::test::strict_nic
