#pragma once

#include <weft/detail/check_toolchain.hpp>

#include <map>
#include <string>

namespace weft::rpc {

/// The options of one call or stream.
struct call_options {
  /// Entries that the server reads with `call::get_metadata`, such as a token or a trace id. Keys and values are any
  /// bytes, and keys are case-sensitive. A key has 1 to 255 bytes. All keys and values, plus 3 bytes for each entry,
  /// may total 8 KiB. They count towards the server's `max_message_size`.
  std::map<std::string, std::string> metadata{};
};

}  // namespace weft::rpc
