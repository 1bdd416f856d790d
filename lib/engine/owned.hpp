#pragma once

#include <memory>
#include <utility>

#include "engine/engine.hpp"

namespace weft::detail {

struct close_and_destroy_later {
  template <class T>
  void operator()(T* object) const noexcept {
    object->close();
    object->get_engine().destroy_later(std::unique_ptr<T>(object));
  }
};

/// Owns an object that calls back into its owner. Resetting the pointer closes the object immediately, but destroys it
/// only after the call stack has unwound, so the owner may reset it inside a callback.
template <class T>
using owned = std::unique_ptr<T, close_and_destroy_later>;

template <class T, class... Arguments>
owned<T> make_owned(engine& owner, Arguments&&... arguments) {
  return owned<T>(new T(owner, std::forward<Arguments>(arguments)...));
}

}  // namespace weft::detail
