#include "memory/cuda/driver.hpp"

#include <weft/detail/core/status.hpp>

#include <dlfcn.h>

#include <atomic>
#include <expected>
#include <utility>

#include "base/format.hpp"

namespace weft::detail::cuda {
namespace {

constexpr const char* driver_name = "libcuda.so.1";
constinit std::atomic<const driver_api*> loaded_driver = nullptr;

std::expected<driver_api, std::string> resolve_symbols(void* library) {
  driver_api api{};
#define WEFT_CUDA_RESOLVE(member, symbol, ...)                                    \
  api.member = reinterpret_cast<decltype(api.member)>(::dlsym(library, #symbol)); \
  if (!api.member) return std::unexpected("it lacks " #symbol ", and must support CUDA 12.0");
  WEFT_CUDA_FUNCTIONS(WEFT_CUDA_RESOLVE)
#undef WEFT_CUDA_RESOLVE
  return api;
}

// The library is never unloaded.
std::expected<const driver_api*, std::string> load_driver(int flags) {
  if (const driver_api* api = loaded_driver.load(std::memory_order_acquire)) return api;
  void* const library = ::dlopen(driver_name, RTLD_NOW | flags);
  if (!library) {
    const char* const reason = ::dlerror();
    return std::unexpected(reason ? reason : "");
  }
  static const auto& api = *new auto(resolve_symbols(library));
  if (!api) return std::unexpected(api.error());
  loaded_driver.store(&*api, std::memory_order_release);
  return &*api;
}

}  // namespace

const driver_api* find_loaded_driver() noexcept { return load_driver(RTLD_NOLOAD).value_or(nullptr); }

const driver_api& get_driver() {
  const auto api = load_driver(0);
  if (!api) throw failure(status::not_supported, "cannot load the CUDA driver: " + api.error());
  return **api;
}

std::string describe_result(result code) {
  const char* name = nullptr;
  get_driver().get_error_name(code, &name);
  return name ? name : format_text("CUDA error {}", std::to_underlying(code));
}

void check_result(result code, const char* action) {
  if (code == result::success) return;
  throw failure(code == result::out_of_memory ? status::no_memory : status::io_error,
                format_text("cannot {}: {}", action, describe_result(code)));
}

context_id get_context_id(context queried) {
  context_id id = 0;
  return get_driver().get_context_id(queried, &id) == result::success ? id : 0;
}

bool attach_thread(context current) {
  if (get_driver().push_context(current) != result::success) return false;
  // In the default mode, allocating or synchronizing fails while another thread captures a graph, and invalidates it.
  int mode = capture_mode_relaxed;
  get_driver().exchange_capture_mode(&mode);
  return true;
}

}  // namespace weft::detail::cuda
