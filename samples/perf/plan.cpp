#include "perf/plan.hpp"

#include <weft/printable.hpp>

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <weft/extent.hpp>

#include "common/output.hpp"

namespace perf {
namespace {

constexpr std::string_view protocol_name = "weft-perf/1";

}  // namespace

std::size_t plan::get_queue_depth() const {
  // As on a socket, the writes to a stream must not overlap.
  if (get_test().is_latency || (get_transport() == transport::stream && get_test().operation == operation_type::send))
    return 1;
  if (get_transport() == transport::pubsub) return 1;  // The publisher has its own queue.
  constexpr std::size_t target_bytes_in_flight = std::size_t{4} << 20U;
  return outstanding > 0 ? outstanding : std::clamp<std::size_t>(target_bytes_in_flight / size, 2, 64);
}

void plan::validate() const {
  if (!tests.contains(test_name) || !transports.contains(type_name) || size == 0 || connection_count == 0 ||
      connection_count > max_connections || outstanding > max_outstanding) {
    throw std::runtime_error("invalid test parameters: " + weft::printable(to_string()));
  }
  if (get_transport() == transport::pubsub && get_test().operation != operation_type::send)
    throw std::runtime_error("type pubsub has only the tests send_lat and send_bw, not " + test_name);
  if (page_size > 0 && size / page_size >= weft::max_extents) {
    throw std::runtime_error(sample::format_text(
        "size {} with page size {} reaches the limit of {} extents per operation", size, page_size, weft::max_extents));
  }
  if (size > max_memory / connection_count / get_queue_depth()) {
    throw std::runtime_error(
        sample::format_text("{} connections with {} buffers of {} bytes each exceed the limit of {} MiB per thread",
                            connection_count, get_queue_depth(), size, max_memory >> 20U));
  }
}

std::string plan::to_string() const {
  return sample::format_text("{} {} {} {} {} {} {:d}", protocol_name, test_name, type_name, size, connection_count,
                             outstanding, check);
}

plan plan::parse(const std::string& text) {
  plan test_plan;
  std::string protocol;
  std::istringstream fields(text);
  fields >> protocol >> test_plan.test_name >> test_plan.type_name >> test_plan.size >> test_plan.connection_count >>
      test_plan.outstanding >> test_plan.check;
  if (!fields || protocol != protocol_name)
    throw std::runtime_error("the peer is not weft-perf: " + weft::printable(text));
  test_plan.validate();
  return test_plan;
}

}  // namespace perf
