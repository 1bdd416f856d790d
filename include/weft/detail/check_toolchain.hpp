// Every public header includes this one first, directly or indirectly, so that its error precedes any other.

#pragma once

#include <cstddef>  // Defines _GLIBCXX_RELEASE.

#if __cplusplus < 202302L || (defined(__clang__) ? __clang_major__ < 22 : __GNUC__ < 16) || _GLIBCXX_RELEASE < 16
// Empties the umbrella headers, so that no other error follows.
#define WEFT_UNSUPPORTED_TOOLCHAIN
#error "weft needs GCC 16 or clang 22, with -std=c++23 and the libstdc++ of GCC 16"
#endif
