#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <utility>

namespace weft::detail {

/// The only friend of the public classes. Gives them access to each other's private members.
struct access {
  template <class T, class... Arguments>
  static T make(Arguments&&... arguments) {
    return T(std::forward<Arguments>(arguments)...);
  }

  template <class T>
  static auto& handle(T& object) noexcept {
    return object.handle_;
  }

  template <class T>
  static const auto& value(const T& object) noexcept {
    return object.value_;
  }

  template <class T>
  static auto take_block(T& object) noexcept {
    return std::move(object.block_);
  }

  template <class T>
  static const auto& core(const T& object) noexcept {
    if constexpr (requires { object.handle_.core(); }) {
      return object.handle_.core();
    } else {
      return object.core_;
    }
  }
};

}  // namespace weft::detail
