#include "harness/plot.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>

#include "harness/statistics.hpp"
#include "harness/text.hpp"

namespace bench {
namespace {

// The background is transparent, so all colours have medium brightness. Dash patterns distinguish lines without colour.
constexpr const char* text_colour = "#7d8590";
struct line_style {
  const char* colour;
  const char* dashes;
};
constexpr std::array<line_style, 6> line_styles{{{"#e5532d", "none"},
                                                 {"#2f81f7", "7 3"},
                                                 {"#c58a00", "none"},
                                                 {"#1f9e6e", "2 3"},
                                                 {"#a371f7", "9 3 2 3"},
                                                 {"#db61a2", "4 4"}}};

/// Maps values in [`low`, `high`] to pixels in [`first`, `last`].
struct log_axis {
  double low;
  double high;
  double first;
  double last;

  double operator()(double value) const {
    return first + (last - first) * std::log(value / low) / std::log(high / low);
  }
};

std::string render_label(double x, double y, const char* anchor, const std::string& text) {
  return std::format("<text x='{:.0f}' y='{:.0f}' text-anchor='{}'>{}</text>\n", x, y, anchor, text);
}

std::string render_grid_line(double x1, double y1, double x2, double y2) {
  return std::format("<path d='M{:.1f} {:.1f}L{:.1f} {:.1f}' stroke='{}' stroke-opacity='0.3'/>\n", x1, y1, x2, y2,
                     text_colour);
}

std::string render_curve(const std::string& points, const line_style& style) {
  return std::format("<polyline points='{}' fill='none' stroke='{}' stroke-width='2' stroke-dasharray='{}'/>\n", points,
                     style.colour, style.dashes);
}

std::string render_grid(const log_axis& x, const log_axis& y) {
  std::string svg;
  for (auto size = static_cast<std::size_t>(x.low); size <= static_cast<std::size_t>(x.high); size *= 8) {
    const double pixel = x(static_cast<double>(size));
    svg += render_grid_line(pixel, y.first, pixel, y.last) +
           render_label(pixel, y.first + 18, "middle", format_size(size));
  }
  for (long power = std::lround(std::log10(y.low)); power <= std::lround(std::log10(y.high)); ++power) {
    const double value = std::pow(10, power);
    svg += render_grid_line(x.first, y(value), x.last, y(value));
    svg += render_label(x.first - 8, y(value) + 4, "end", std::format("{:g}", value));
  }
  return svg;
}

}  // namespace

std::string render_plot(const scenario& benchmark, std::vector<record> records) {
  std::erase_if(records, [](const record& result) { return !result.skip_reason.empty(); });
  const auto get_median = [&](const record& result, std::size_t size) {
    return median(result.get_values(benchmark.reported_metric.primary, size));
  };
  series log_values;
  for (const record& result : records) {
    for (std::size_t size = 0; size < benchmark.sizes.size(); ++size)
      log_values.push_back(std::log10(get_median(result, size)));
  }
  if (log_values.empty()) return {};
  const auto [min_exponent, max_exponent] = std::ranges::minmax(log_values);
  const log_axis x{static_cast<double>(benchmark.sizes.front()), static_cast<double>(benchmark.sizes.back()), 70, 620};
  const log_axis y{std::pow(10, std::floor(min_exponent)), std::pow(10, std::floor(max_exponent) + 1), 370, 40};

  const std::string title = std::format("{}, in {}", benchmark.title, benchmark.reported_metric.primary.unit);
  std::string svg = std::format(
      "<svg xmlns='http://www.w3.org/2000/svg' width='800' height='400' viewBox='0 0 800 400' "
      "font-family='sans-serif' font-size='13' fill='{}'>\n<title>{}</title>\n",
      text_colour, title);
  svg += render_label(x.first, y.last - 18, "start", title) + render_grid(x, y);
  // Backwards, so that the first entry is on top.
  for (std::size_t index = records.size(); index-- > 0;) {
    std::string points;
    for (std::size_t size = 0; size < benchmark.sizes.size(); ++size) {
      points += std::format("{:.1f},{:.1f} ", x(static_cast<double>(benchmark.sizes[size])),
                            y(get_median(records[index], size)));
    }
    const line_style& style = line_styles[index % line_styles.size()];
    const double legend_y = y.last + 10 + 22 * static_cast<double>(index);
    svg += render_curve(points, style) +
           render_curve(std::format("{0},{2} {1},{2}", x.last + 16, x.last + 48, legend_y), style);
    svg += render_label(x.last + 56, legend_y + 4, "start", records[index].source->subject.name);
  }
  return svg + "</svg>\n";
}

}  // namespace bench
