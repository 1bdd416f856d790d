#include <weft/detail/core/device_core.hpp>

#include "engine/engine.hpp"
#include "memory/range_check.hpp"
#include "memory/registrar.hpp"

namespace weft::detail {
namespace {

class region final : public region_core {
 public:
  region(std::shared_ptr<engine> owner, segment memory, remote_access rights)
      : engine_(std::move(owner)), memory_{memory, ofi::access_flags::local | to_purpose(rights)} {
    if (memory.empty()) throw failure(status::invalid_argument, "a memory region needs at least one byte");
    if (const auto device = device_memory::identify(memory)) {
      device->try_export(rights);
      memory_.device = device;
    }
    const engine::guard lock(*engine_);
    if (rights != remote_access::none && !memory_.device) check_exposed_range(*engine_, memory, rights);
    memory_.is_writable = memory_.device || !find_bad_range(*engine_, {&memory, 1}, remote_access::write);
    memory_.is_readable = memory_.is_writable || !find_bad_range(*engine_, {&memory, 1}, remote_access::read);
    engine_->use_service<memory_table>().add_region(memory_);
  }

  ~region() override {
    const engine::guard lock(*engine_);
    engine_->use_service<memory_table>().remove_region(memory_);
  }

  [[nodiscard]] bool is_on_device() const noexcept { return memory_.device != nullptr; }

 private:
  std::shared_ptr<engine> engine_;
  persistent_memory memory_;
};

}  // namespace

bool is_device_region(const region_core& core) noexcept { return static_cast<const region&>(core).is_on_device(); }

std::unique_ptr<region_core> make_region_core(const std::shared_ptr<fabric_core>& fabric, segment memory,
                                              remote_access rights) {
  return std::make_unique<region>(engine::from(fabric), memory, rights);
}

}  // namespace weft::detail
