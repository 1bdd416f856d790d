// libfabric's verbs provider searches /proc/kallsyms for GPU memory support when it initialises, even with no device.
// That costs each test process more CPU time than most tests take, so the file reads as empty unless verbs is tested.

#include <dlfcn.h>

#include <cstdio>
#include <string_view>

#include "support/provider.hpp"

#ifndef WEFT_SANITIZED  // The sanitizers replace fopen themselves.

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved
extern "C" std::FILE* fopen(const char* path, const char* mode) {
  static const auto next_fopen = reinterpret_cast<decltype(&std::fopen)>(::dlsym(RTLD_NEXT, "fopen"));
  const bool is_hidden = std::string_view(path) == "/proc/kallsyms" && !weft::test::uses_verbs();
  return next_fopen(is_hidden ? "/dev/null" : path, mode);
}

#endif
