// Replaces C library functions for libfabric alone, where no libfabric call can change what a provider does with them.

#pragma once

#include <string_view>

namespace weft::detail::ofi {

/// Makes libfabric and its provider libraries call `wrapper` instead of the function `name`, by changing their global
/// offset tables. Returns false if no library has been changed, as with a static libfabric.
bool wrap_provider_import(std::string_view name, void* wrapper) noexcept;

template <class Result, class... Parameters>
bool wrap_provider_import(std::string_view name, Result (*wrapper)(Parameters...)) noexcept {
  return wrap_provider_import(name, reinterpret_cast<void*>(wrapper));
}

}  // namespace weft::detail::ofi
