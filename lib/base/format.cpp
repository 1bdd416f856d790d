#include "base/format.hpp"

namespace weft::detail {

std::string vformat_text(std::string_view pattern, std::format_args arguments) {
  return std::vformat(pattern, arguments);
}

}  // namespace weft::detail
