#pragma once

#include <cerrno>
#include <system_error>

namespace weft::test {

/// Returns `result`, or throws `std::system_error` with `errno` if it is negative.
inline int check_syscall(int result, const char* syscall_name) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), syscall_name);
  return result;
}

}  // namespace weft::test
