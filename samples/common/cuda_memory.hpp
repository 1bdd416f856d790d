// GPU memory through the CUDA driver, which is loaded at run time. A program that uses it therefore builds without the
// CUDA toolkit, and starts without a GPU.

#pragma once

#include <dlfcn.h>

#include <boost/asio/buffer.hpp>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

namespace sample {

/// Returns the function `name` of the CUDA driver. Throws if there is no driver.
inline void* find_cuda_function(const char* name) {
  static void* const library = ::dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("cannot load the CUDA driver, libcuda.so.1");
  void* const function = ::dlsym(library, name);
  if (!function) throw std::runtime_error(std::string("the CUDA driver has no function ") + name);
  return function;
}

/// A function of the CUDA driver API. A call throws if it fails.
template <class... Parameters>
class cuda_function {
 public:
  explicit cuda_function(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Parameters...)>(find_cuda_function(name))) {}

  void operator()(Parameters... arguments) const {
    const int result = try_call(arguments...);
    if (result == 0) return;
    const char* error_name = nullptr;
    cuda_function<int, const char**>("cuGetErrorName").try_call(result, &error_name);
    throw std::runtime_error(std::string(name_) + " failed: " + (error_name ? error_name : std::to_string(result)));
  }

  /// Returns the `CUresult`.
  int try_call(Parameters... arguments) const noexcept { return function_(arguments...); }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

/// Makes the primary context of the first GPU current on this thread. Throws if there is no GPU.
inline void select_first_gpu() {
  int device = 0;
  void* context = nullptr;
  cuda_function<unsigned>("cuInit")(0);
  cuda_function<int*, int>("cuDeviceGet")(&device, 0);
  cuda_function<void**, int>("cuDevicePrimaryCtxRetain")(&context, device);
  cuda_function<void*>("cuCtxSetCurrent")(context);
}

/// One allocation, on the host or on the first GPU. The CPU accesses it only through `write` and `read`.
class memory_block {
 public:
  memory_block(std::size_t size, bool is_on_gpu) : host_bytes_(is_on_gpu ? 0 : size), size_(size) {
    if (!is_on_gpu) return;
    select_first_gpu();
    cuda_function<std::byte**, std::size_t>("cuMemAlloc_v2")(&device_bytes_, size);
  }
  memory_block(const memory_block&) = delete;
  memory_block& operator=(const memory_block&) = delete;
  ~memory_block() {
    if (device_bytes_) cuda_function<std::byte*>("cuMemFree_v2").try_call(device_bytes_);
  }

  [[nodiscard]] bool is_on_gpu() const noexcept { return device_bytes_ != nullptr; }
  [[nodiscard]] std::byte* data() noexcept { return is_on_gpu() ? device_bytes_ : host_bytes_.data(); }
  [[nodiscard]] boost::asio::mutable_buffer get_buffer() noexcept { return {data(), size_}; }

  /// On a GPU, the write may still be in progress on the default stream when this returns.
  void write(std::size_t offset, boost::asio::const_buffer source) {
    copy("cuMemcpyHtoD_v2", data() + offset, source.data(), source.size());
  }
  void read(std::size_t offset, boost::asio::mutable_buffer destination) {
    copy("cuMemcpyDtoH_v2", destination.data(), data() + offset, destination.size());
  }

 private:
  void copy(const char* function_name, void* destination, const void* source, std::size_t size) const {
    if (!is_on_gpu()) return void(std::memcpy(destination, source, size));
    const cuda_function<void*, const void*, std::size_t> copy_on_device(function_name);
    copy_on_device(destination, source, size);
  }

  std::vector<std::byte> host_bytes_;
  std::byte* device_bytes_ = nullptr;
  std::size_t size_;
};

}  // namespace sample
