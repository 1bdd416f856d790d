// Memory on the test driver, or on a real GPU if WEFT_TEST_GPU is set, and a peer process that has some.

#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "memory/cuda/driver.hpp"
#include "stress/cuda/driver/controls.hpp"
#include "support/channels.hpp"

namespace weft::test {

namespace driver = weft::detail::cuda;

/// Loads the driver, and makes the first device's context current on this thread.
struct cuda_driver {
  cuda_driver() {
    void* const library = ::dlopen(std::getenv("WEFT_TEST_GPU") ? "libcuda.so.1" : WEFT_TEST_CUDA_DRIVER, RTLD_NOW);
    if (!library) throw std::runtime_error(::dlerror());
    if (void* const get_controls = ::dlsym(library, "weft_get_cuda_controls"))
      controls = reinterpret_cast<get_cuda_controls_function>(get_controls)();
    driver::context primary = nullptr;
    driver::check_result(driver::get_driver().initialize(0), "initialize CUDA");
    driver::check_result(driver::get_driver().retain_primary_context(&primary, 0), "retain a context");
    scope.emplace(primary);
  }
  cuda_driver(const cuda_driver&) = delete;
  cuda_driver& operator=(const cuda_driver&) = delete;
  ~cuda_driver() {
    if (!controls) return;
    controls->rejects_ipc = controls->rejects_registration = controls->is_capturing = false;
    controls->rejects_flush = controls->opens_own_handles = controls->rejects_allocation = false;
    controls->rejects_pinning = controls->rejects_module = controls->uses_reservation = false;
    set_paused(false);
  }

  void set_paused(bool is_paused) const {
    controls->is_paused = is_paused;
    controls->is_paused.notify_all();
  }

  cuda_controls* controls = nullptr;  ///< Null on a real GPU.
  std::optional<driver::context_scope> scope;
};

#define SKIP_ON_REAL_GPU() \
  if (!controls) GTEST_SKIP() << "this test controls the test driver"

enum class memory_kind : char { host = 'h', device = 'd', exported = 'e' };

inline constexpr std::size_t test_memory_size = std::size_t{12} << 20U;

/// Device memory has a region, which has remote rights if it is `exported`.
class test_memory {
 public:
  test_memory(const weft::fabric& owner, memory_kind kind, std::string_view contents = {},
              std::size_t size = test_memory_size) {
    if (kind == memory_kind::host) {
      host_.resize(size);
      address_ = driver::get_address(host_.data());
    } else {
      driver::check_result(driver::get_driver().allocate_memory(&address_, size), "allocate");
      region.emplace(owner, get_buffer(size),
                     kind == memory_kind::exported ? remote_access::read_write : remote_access::none);
    }
    write(std::string(contents).append(size - contents.size(), '\0'));
  }
  test_memory(const test_memory&) = delete;
  test_memory& operator=(const test_memory&) = delete;
  ~test_memory() {
    region.reset();
    if (host_.empty()) driver::get_driver().free_memory(address_);
  }

  [[nodiscard]] asio::mutable_buffer get_buffer(std::size_t size = test_memory_size, std::size_t offset = 0) const {
    return {reinterpret_cast<void*>(address_ + offset), size};
  }

  // These use the default stream, which is not ordered with weft's.
  void write(std::string_view bytes) const { copy_bytes(address_, driver::get_address(bytes.data()), bytes.size()); }
  [[nodiscard]] std::string read(std::size_t size = test_memory_size) const {
    std::string bytes(size, '\0');
    copy_bytes(driver::get_address(bytes.data()), address_, size);
    return bytes;
  }

  std::optional<memory_region> region;

 private:
  static void copy_bytes(driver::device_address destination, driver::device_address source, std::size_t size) {
    driver::check_result(driver::get_driver().copy_async(destination, source, size, nullptr), "copy");
    driver::check_result(driver::get_driver().synchronize_stream(nullptr), "synchronize");
  }

  std::string host_;
  driver::device_address address_ = 0;
};

/// The driver comes first, since a fabric requests FI_HMEM only if it finds one.
class cuda_fixture : public testing::Test, public cuda_driver, public log_capture, public channel_loop {
 protected:
  cuda_fixture() : channel_loop(make_options()) {}

  /// Pauses the test driver, calls `start`, and runs the loop until a copy is in progress.
  auto start_paused(auto start) {
    const int count = controls->started_copy_count;
    set_paused(true);
    auto operation = start();
    run_until([&] { return (run_for(1ms), controls->started_copy_count > count); });
    return operation;
  }

  /// Expects that the loop runs, but that `operation` completes only after the test driver resumes.
  error_code resume_and_wait(const auto& operation) {
    run_for(60ms);
    EXPECT_FALSE(operation.is_done());
    set_paused(false);
    return wait(operation);
  }

  const std::string pattern = make_long_pattern(test_memory_size);
};

inline std::uint64_t get_device_bytes(const traffic_stats& stats) {
  return stats.device_bytes_ipc + stats.device_bytes_rdma + stats.device_bytes_staged;
}

}  // namespace weft::test
