#include "common/json.hpp"

#include <boost/json/src.hpp>

#include <string>

#include "common/output.hpp"

namespace sample {

void print_json_line(std::FILE* stream, const boost::json::value& value) {
  std::string line;
  for (const char character : boost::json::serialize(value)) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte <= '~') {
      line += character;
    } else {
      line += format_text("\\u{:04x}", byte);
    }
  }
  print_line(stream, "{}", line);
}

}  // namespace sample
