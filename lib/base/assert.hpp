#pragma once

#ifdef WEFT_ASSERTIONS

#include <cstdio>
#include <cstdlib>

namespace weft::detail {

[[noreturn, gnu::cold]] inline void fail_assertion(const char* condition, const char* file, int line) noexcept {
  std::fprintf(stderr, "%s:%d: weft assertion failed: %s\n", file, line, condition);
  std::abort();
}

}  // namespace weft::detail

/// Aborts if an internal invariant does not hold. Not for values that a peer or a caller controls.
#define WEFT_ASSERT(...) ((__VA_ARGS__) ? void() : ::weft::detail::fail_assertion(#__VA_ARGS__, __FILE__, __LINE__))

#else

// Compiled but not evaluated, so that the condition stays valid and its variables count as used.
#define WEFT_ASSERT(...) (true ? void() : static_cast<void>(__VA_ARGS__))

#endif
