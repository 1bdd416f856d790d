// The test parameters that a client sends to the server, for one size.

#pragma once

#include <cstddef>
#include <map>
#include <string>

namespace perf {

enum class transport { channel, msg, stream, rdm, pubsub };
enum class operation_type { send, put, get, call };

struct test {
  operation_type operation = operation_type::send;
  bool is_latency = true;

  [[nodiscard]] bool is_remote_access() const {
    return operation == operation_type::put || operation == operation_type::get;
  }
  bool operator==(const test&) const = default;
};

inline const std::map<std::string, transport> transports{{"channel", transport::channel},
                                                         {"msg", transport::msg},
                                                         {"stream", transport::stream},
                                                         {"rdm", transport::rdm},
                                                         {"pubsub", transport::pubsub}};

inline const std::map<std::string, test> tests{
    {"send_lat", {operation_type::send, true}}, {"send_bw", {operation_type::send, false}},
    {"put_lat", {operation_type::put, true}},   {"put_bw", {operation_type::put, false}},
    {"get_lat", {operation_type::get, true}},   {"get_bw", {operation_type::get, false}},
    {"call_lat", {operation_type::call, true}}, {"call_bw", {operation_type::call, false}}};

/// The work of one thread at each end.
struct plan {
  static constexpr std::size_t max_connections = 1024;
  static constexpr std::size_t max_outstanding = 1024;
  static constexpr std::size_t max_memory = std::size_t{1} << 30U;

  std::string test_name = "send_lat";
  std::string type_name = "channel";
  std::size_t size = 0;
  std::size_t connection_count = 1;
  std::size_t outstanding = 0;  ///< 0 selects the default of `get_queue_depth`.
  bool check = false;
  std::size_t page_size = 0;  ///< If not 0, a put or get is a shuffled list of extents of this size. Client only.

  [[nodiscard]] test get_test() const { return tests.at(test_name); }
  [[nodiscard]] transport get_transport() const { return transports.at(type_name); }

  /// Outstanding operations per connection. Each has its own buffer.
  [[nodiscard]] std::size_t get_queue_depth() const;

  /// Throws if a field is invalid or exceeds its limit.
  void validate() const;

  [[nodiscard]] std::string to_string() const;
  static plan parse(const std::string& text);
};

}  // namespace perf
