#include "harness/report.hpp"

#include <algorithm>
#include <format>
#include <print>
#include <string>

#include "harness/statistics.hpp"
#include "harness/text.hpp"

namespace bench {
namespace {

std::string format_with_range(const series& values) {
  if (values.empty()) return "";
  const auto [low, high] = std::ranges::minmax(values);
  const std::string median_text = format_number(median(values));
  return values.size() == 1 ? median_text
                            : std::format("{} ({} to {})", median_text, format_number(low), format_number(high));
}

class reporter {
 public:
  reporter(const scenario& benchmark, const std::vector<record>& records, target_counters& counters)
      : benchmark_(benchmark), records_(records), counters_(counters) {}

  std::vector<row> make_entry_rows() {
    std::vector<row> rows{{"", benchmark_.reported_metric.primary.unit}};
    for (const quantity& detail : benchmark_.reported_metric.details) rows[0].push_back(detail.unit);
    rows[0].insert(rows[0].end(), {get_comparison_heading("this"), "Target"});
    for (const record& result : records_) {
      row& cells = rows.emplace_back(
          row{result.source->subject.name, format_with_range(result.get_values(benchmark_.reported_metric.primary))});
      for (const quantity& detail : benchmark_.reported_metric.details)
        cells.push_back(format_number(median(result.get_values(detail))));
      cells.insert(cells.end(), {format_with_range(compare(result, 0)), check_target(result, 0)});
    }
    return rows;
  }

  // To keep it narrow, only the scenario's second entry and those with a target are compared with the first.
  std::vector<row> make_size_rows() {
    std::vector<row> rows{{benchmark_.reported_metric.primary.unit}};
    for (const std::size_t size : benchmark_.sizes) rows.push_back({format_size(size)});
    const auto add_column = [&](const std::string& heading, const auto& cell) {
      rows[0].push_back(heading);
      for (std::size_t size = 0; size < benchmark_.sizes.size(); ++size) rows[size + 1].push_back(cell(size));
    };
    for (const record& result : records_) {
      add_column(result.source->subject.name, [&](std::size_t size) {
        return format_number(median(result.get_values(benchmark_.reported_metric.primary, size)));
      });
    }
    for (const record& result : records_) {
      if (result.source != &benchmark_.entries.at(1) && !(is_compared(result) && result.source->bound)) continue;
      add_column(get_comparison_heading(result.source->subject.name),
                 [&](std::size_t size) { return format_with_range(compare(result, size)); });
      add_column("Target", [&](std::size_t size) { return check_target(result, size); });
    }
    return rows;
  }

  [[nodiscard]] std::vector<row> make_reference_rows() const {
    const quantity& primary = benchmark_.reported_metric.primary;
    std::vector<row> rows{{primary.unit, "Reference"}};
    for (const std::size_t size : benchmark_.sizes) rows[0].insert(rows[0].end(), {format_size(size), "÷ reference"});
    for (const record& result : records_) {
      const auto reference = std::ranges::find(records_, result.source->reference,
                                               [](const record& other) { return other.source->subject.name; });
      row& cells = rows.emplace_back(row{result.source->subject.name, result.source->reference});
      for (std::size_t size = 0; size < benchmark_.sizes.size(); ++size) {
        const series values = result.get_values(primary, size);
        series ratios;
        if (reference != records_.end())
          std::ranges::transform(values, reference->get_values(primary, size), std::back_inserter(ratios),
                                 std::divides());
        cells.insert(cells.end(), {format_number(median(values)), format_with_range(ratios)});
      }
    }
    return rows;
  }

 private:
  [[nodiscard]] bool is_compared(const record& result) const {
    return benchmark_.comparison_mode != comparison::none && result.source != &benchmark_.entries.front();
  }

  [[nodiscard]] std::string get_comparison_heading(const std::string& other) const {
    const std::string& first = benchmark_.entries.front().subject.name;
    if (benchmark_.comparison_mode == comparison::growth) return other + " ÷ " + first;
    return first + (benchmark_.comparison_mode == comparison::ratio ? " ÷ " : " − ") + other;
  }

  // Compares within each round, whose runs had similar system load. Empty if the first entry did not run.
  [[nodiscard]] series compare(const record& other, std::size_t size) const {
    if (!is_compared(other) || is_compared(records_.front())) return {};
    series values = records_.front().get_values(benchmark_.reported_metric.primary, size);
    std::ranges::transform(values, other.get_values(benchmark_.reported_metric.primary, size), values.begin(),
                           [&](double first, double second) {
                             if (benchmark_.comparison_mode == comparison::growth) return second / first;
                             return benchmark_.comparison_mode == comparison::ratio ? first / second : first - second;
                           });
    return values;
  }

  std::string check_target(const record& result, std::size_t size) {
    const std::optional<target>& bound = result.source->bound;
    const series values =
        is_compared(result) ? compare(result, size) : result.get_values(benchmark_.reported_metric.primary, size);
    if (!bound || values.empty()) return "";
    const bool met = bound->is_met_by(median(values));
    ++(met ? counters_.met : counters_.missed);
    if (!met && bound->enforced && benchmark_.reported_metric.type == metric::kind::count) ++counters_.counts_missed;
    return bound->text + (met ? ": met" : ": **missed**");
  }

  const scenario& benchmark_;
  const std::vector<record>& records_;
  target_counters& counters_;
};

}  // namespace

void print_report(const scenario& benchmark, std::vector<record> records, target_counters& counters) {
  std::erase_if(records, [&](const record& result) {
    if (result.skip_reason.empty()) return false;
    std::print("Skipped '{}': it {}\n\n", result.source->subject.name, result.skip_reason);
    ++counters.skipped;
    return true;
  });
  if (records.empty()) return;
  reporter writer(benchmark, records, counters);
  const bool has_references = benchmark.comparison_mode == comparison::with_reference;
  std::print("{}\n", format_table(has_references               ? writer.make_reference_rows()
                                  : benchmark.sizes.size() > 1 ? writer.make_size_rows()
                                                               : writer.make_entry_rows()));
}

}  // namespace bench
