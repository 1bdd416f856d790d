// A call's metadata on the wire: a `u16` size, and then entries of that total size.

#pragma once

#include <optional>
#include <string_view>

namespace weft::detail::calls {

/// Removes the metadata from the start of `request`, and returns its entries. Returns nothing if it is invalid.
std::optional<std::string_view> take_metadata(std::string_view& request) noexcept;

}  // namespace weft::detail::calls
