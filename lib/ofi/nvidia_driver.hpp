#pragma once

#include <dlfcn.h>
#include <unistd.h>

namespace weft::detail::ofi {

/// Whether this process has CUDA memory, or may get some: it may load the driver's library after it creates a fabric.
inline bool has_nvidia_driver() noexcept {
  if (::access("/dev/nvidiactl", F_OK) == 0) return true;
  void* const library = ::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return library && ::dlclose(library) == 0;
}

}  // namespace weft::detail::ofi
