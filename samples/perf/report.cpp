#include "perf/report.hpp"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "common/json.hpp"
#include "common/output.hpp"

namespace perf {
namespace {

struct column {
  std::string name;
  std::string value;
  bool is_text = false;
};

std::vector<column> get_setting_columns(const plan& test_plan, std::size_t thread_count, const result& test_result) {
  return {{"test", test_plan.test_name, true},
          {"type", test_plan.type_name, true},
          {"provider", test_result.provider, true},
          {"threads", std::to_string(thread_count)},
          {"connections", std::to_string(test_plan.connection_count * thread_count)},
          {"outstanding", std::to_string(test_plan.get_queue_depth())}};
}

std::vector<column> get_result_columns(const plan& test_plan, const result& test_result) {
  std::vector<column> columns{{"bytes", std::to_string(test_plan.size)},
                              {"iterations", std::to_string(test_result.operations)}};
  const auto add = [&](const char* name, double value, int decimals) {
    columns.push_back({name, sample::format_text("{:.{}f}", value, decimals)});
  };
  const double rate = static_cast<double>(test_result.operations) / test_result.seconds;
  if (test_plan.get_test().is_latency) {
    add("min_us", test_result.latency.get_quantile(0), 2);
    add("median_us", test_result.latency.get_quantile(0.5), 2);
    add("p99_us", test_result.latency.get_quantile(0.99), 2);
    add("p999_us", test_result.latency.get_quantile(0.999), 2);
    add("max_us", test_result.latency.get_quantile(1), 2);
    add("mean_us", test_result.latency.get_mean(), 2);
  } else {
    add("per_second", rate, 0);
    add("mib_per_second", rate * static_cast<double>(test_plan.size) / (1U << 20U), 2);
  }
  add("client_cpu", test_result.client_cpu, 0);
  add("server_cpu", test_result.server_cpu, 0);
  return columns;
}

// A number is converted from its text, so that it is rounded as in the other formats.
boost::json::value to_json(const column& field) {
  if (field.is_text) return boost::json::value(field.value);
  if (field.value.contains('.')) return std::strtod(field.value.c_str(), nullptr);
  return std::strtoull(field.value.c_str(), nullptr, 10);
}

std::string align_to_column(const column& target, const std::string& text) {
  return sample::format_text("{:>{}}", text, std::max<std::size_t>(11, target.name.size()));
}

std::string join_columns(const std::vector<column>& columns, std::string_view separator, auto get_text) {
  std::vector<std::string> texts;
  for (const column& field : columns) texts.push_back(get_text(field));
  return sample::join_texts(texts, separator);
}

void print_columns(const std::vector<column>& columns, std::string_view separator, auto get_text) {
  sample::print_line(stdout, "{}", join_columns(columns, separator, get_text));
}

}  // namespace

void print_result(format output_format, const plan& test_plan, std::size_t thread_count, const result& test_result,
                  bool is_first) {
  std::vector<column> columns = get_setting_columns(test_plan, thread_count, test_result);
  const std::vector<column> result_columns = get_result_columns(test_plan, test_result);
  if (output_format == format::table) {
    if (is_first) {
      columns.pop_back();  // It may differ from size to size.
      print_columns(columns, ", ", [](const column& field) { return field.name + ' ' + field.value; });
      print_columns(result_columns, " ", [](const column& field) { return align_to_column(field, field.name); });
    }
    return print_columns(result_columns, " ", [](const column& field) { return align_to_column(field, field.value); });
  }
  columns.insert(columns.end(), result_columns.begin(), result_columns.end());
  if (output_format == format::csv) {
    if (is_first) print_columns(columns, ",", [](const column& field) { return field.name; });
    return print_columns(columns, ",", [](const column& field) { return field.value; });
  }
  boost::json::object object;
  for (const column& field : columns) object[field.name] = to_json(field);
  sample::print_json_line(stdout, object);
}

}  // namespace perf
