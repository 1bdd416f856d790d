#pragma once

#include <weft/detail/core/ticket_fields.hpp>

#include <map>
#include <memory>
#include <optional>

#include "base/list.hpp"
#include "memory/cuda/driver.hpp"

namespace weft::detail {

/// A range of CUDA memory, which the CPU cannot access.
struct device_memory {
  /// Notified under the fabric's lock when the region ends, so that peers close its handle.
  class observer : public list_hook<observer> {
   public:
    virtual void on_export_ended(const cuda::ipc_handle& handle) noexcept = 0;

   protected:
    ~observer() = default;
  };

  /// Asks the driver, if the process has loaded it. Returns null unless all of `bytes` is memory of one device.
  static std::shared_ptr<device_memory> identify(segment bytes);

  /// Sets `handle` if a peer that opens it gains no more than `rights` on `bytes`, and otherwise `export_error`.
  void try_export(remote_access rights);

  segment bytes;
  cuda::context context = nullptr;
  int ordinal = 0;
  std::optional<cuda::ipc_handle> handle{};  ///< Of the allocation, which starts at `bytes.data()`.
  const char* export_error = "it is not in a memory_region with remote_access::read_write";
};

/// The device memory among some buffers.
struct device_usage {
  explicit operator bool() const noexcept { return memory != nullptr; }

  std::shared_ptr<const device_memory> memory{};  ///< Of the first buffer that is on a device.
  bool is_uniform = false;                        ///< Whether it contains all the buffers.
};

/// The device memory of a fabric's regions and grants.
class device_table {
 public:
  /// An object whose fast path assumes host memory. It is notified once, and leaves that path for good.
  class observer : public list_hook<observer> {
   public:
    virtual void on_device_memory() noexcept = 0;

   protected:
    ~observer() = default;
  };

  /// Whether the fabric has ever had device memory.
  [[nodiscard]] const bool& is_enabled() const noexcept { return is_enabled_; }
  void enable() noexcept;
  void add_observer(observer& added) noexcept { is_enabled_ ? added.on_device_memory() : observers_.push_back(added); }
  void add_export_observer(device_memory::observer& added) noexcept { export_observers_.push_back(added); }

  void add_memory(std::shared_ptr<const device_memory> memory);
  void remove_memory(const device_memory& memory) noexcept;

  /// Memory that contains `buffer`, preferably exported, or null.
  [[nodiscard]] std::shared_ptr<const device_memory> find_memory(segment buffer) const noexcept;
  [[nodiscard]] device_usage find_usage(std::span<const segment> buffers) const noexcept;

 private:
  std::multimap<const std::byte*, std::shared_ptr<const device_memory>> ranges_;  // By start address.
  std::size_t max_range_size_ = 0;
  list<observer, observer> observers_;
  list<device_memory::observer, device_memory::observer> export_observers_;
  bool is_enabled_ = false;
};

}  // namespace weft::detail
