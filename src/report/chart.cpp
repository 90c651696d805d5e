#include "src/report/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "kernels/arithmetic.h"
#include "src/report/axis.h"
#include "src/report/markup.h"

namespace upcast {
namespace {

constexpr size_t kMostDots = 60;  // of an exact line, or of all the lines together

// Coordinates are percentages of the frame, from its top left.
struct Frame {
  Axis steps;
  Axis values;

  double x(double step) const { return 100 * steps.share(step); }
  double y(double value) const {
    constexpr double kFar = 1e4;  // browsers drop a line whose coordinates are huge
    const double exact = 100 - 100 * values.share(value);
    return std::isnan(exact) ? kFar : std::clamp(exact, -kFar, kFar);
  }
  std::string vertex(double step, double value) const {
    return fmt::format("{:.1f},{:.1f} ", x(step), y(value));
  }
};

// The least and the greatest value that the chart has room for.
std::pair<double, double> range_of(const Chart& chart) {
  const bool all = std::ranges::none_of(chart.lines, &ChartLine::sets_scale);
  std::vector<double> values;
  double usual = -HUGE_VAL;
  for (const ChartLine& line : chart.lines) {
    if (!all && !line.sets_scale) continue;
    for (const ChartPoint& point : line.points) {
      values.push_back(point.value);
      if (line.is_exact || &point == &line.points.front()) usual = std::max(usual, point.value);
    }
  }
  std::ranges::sort(values);
  if (!chart.cuts_spikes) return {values.front(), values.back()};
  // A spike is among the top twentieth of the values, and would squeeze the rest into a third of the height.
  usual = std::max(usual, values[values.size() - 1 - values.size() / 20]);
  return {values.front(), *std::prev(std::ranges::upper_bound(values, usual + 2 * (usual - values.front())))};
}

std::string grid(const Frame& frame, bool logarithmic) {
  std::string svg;
  for (const double value : frame.values.ticks()) {
    svg += fmt::format(R"(<line class="grid" x2="100%" y1="{0:.1f}%" y2="{0:.1f}%"/>)"
                       R"(<text x="-6" y="{0:.1f}%" dy="4" text-anchor="end">{1}</text>)",
                       frame.y(value), tick_label(value));
  }
  for (const double step : frame.steps.ticks()) {
    svg += fmt::format(R"(<text x="{:.1f}%" y="100%" dy="18" text-anchor="middle">{}</text>)", frame.x(step),
                       tick_label(step));
  }
  return svg + fmt::format(R"(<text x="50%" y="100%" dy="34" text-anchor="middle">step{}</text>)",
                           logarithmic ? " (values on a log scale)" : "");
}

// A stroke of no length, whose round cap keeps its shape when the frame stretches.
std::string dot(const Frame& frame, const ChartPoint& point, std::string_view classes) {
  return fmt::format(R"(<path class="{}" d="M{}h.01"><title>step {}: {:.6g}</title></path>)", classes,
                     frame.vertex(point.step, point.value), point.step, point.value);
}

std::string curve(const Frame& frame, const ChartLine& line, bool dotted) {
  const std::span<const ChartPoint> points = line.points;
  const size_t group_size = kernels::divide_up(std::ssize(points), kMostChartPoints);
  std::string means, upper, lower, dots;
  for (size_t first = 0; first < points.size(); first += group_size) {
    const auto group = points.subspan(first, std::min(group_size, points.size() - first));
    const auto [least, most] = std::ranges::minmax(group, {}, &ChartPoint::value);
    const ChartPoint mean = mean_of(group);
    means += frame.vertex(mean.step, mean.value);
    upper += frame.vertex(mean.step, most.value);
    lower.insert(0, frame.vertex(mean.step, least.value));
    if (dotted) dots += dot(frame, mean, "dot");
  }
  const std::string band = group_size > 1 ? fmt::format(R"(<polygon points="{}{}"/>)", upper, lower) : "";
  return fmt::format(R"(<g class="{}"><title>{}</title>{}<polyline points="{}"/>{}</g>)", line.classes,
                     escaped(line.name), band, means, dots);
}

std::string drawn_mark(const Frame& frame, const ChartMark& mark) {
  const auto& [step, value, name, classes] = mark;
  const std::string shape =
      step && value
          ? fmt::format(R"(<circle cx="{:.1f}%" cy="{:.1f}%" r="7"/>)", frame.x(*step), frame.y(*value))
      : step ? fmt::format(R"(<line x1="{0:.1f}%" x2="{0:.1f}%" y2="100%"/>)", frame.x(*step))
             : fmt::format(R"(<line x2="100%" y1="{0:.1f}%" y2="{0:.1f}%"/>)", frame.y(value.value()));
  return fmt::format(R"(<g class="mark {}"><title>{}</title>{}</g>)", classes, escaped(name), shape);
}

}  // namespace

ChartPoint mean_of(std::span<const ChartPoint> group) {
  double mean = 0;
  for (const ChartPoint& point : group) mean += point.value / static_cast<double>(group.size());
  return {(group.front().step + group.back().step) / 2, mean};
}

std::vector<ChartPoint> thinned(std::span<const ChartPoint> points, size_t most) {
  if (points.size() <= most) return {points.begin(), points.end()};
  const auto inner = points.subspan(1);
  const size_t groups = most - 1;
  std::vector<ChartPoint> means = {points.front()};
  for (size_t group = 0; group < groups; ++group) {
    const size_t first = inner.size() * group / groups;
    means.push_back(mean_of(inner.subspan(first, inner.size() * (group + 1) / groups - first)));
  }
  return means;
}

DrawnChart draw(const Chart& chart, const std::string& title) {
  double first_step = HUGE_VAL;
  double last_step = -HUGE_VAL;
  size_t points = 0;
  for (const ChartLine& line : chart.lines) {
    first_step = std::min(first_step, line.points.front().step);
    last_step = std::max(last_step, line.points.back().step);
    points += line.points.size();
  }
  const auto [least, most] = range_of(chart);
  const bool logarithmic = chart.allow_logarithmic && least > 0 && most > 1000 * least;
  const Frame frame{Axis::of_steps(first_step, last_step), Axis::of_values(least, most, logarithmic)};
  const bool has_exact = std::ranges::any_of(chart.lines, &ChartLine::is_exact);

  DrawnChart drawn;
  std::string curves, marks;
  for (const ChartLine& line : chart.lines) {
    const bool dotted = line.is_exact ? line.points.size() <= kMostDots : !has_exact && points <= kMostDots;
    curves += curve(frame, line, dotted || line.points.size() == 1);
    drawn.lines_cut_off += std::ranges::any_of(
        line.points, [&](const ChartPoint& point) { return std::abs(frame.y(point.value) - 50) > 51; });
  }
  for (const ChartMark& mark : chart.marks) {
    if (!mark.step || std::abs(frame.x(*mark.step) - 50) < 51) marks += drawn_mark(frame, mark);
  }
  drawn.html =
      fmt::format(R"(<div class="chart" role="img" aria-label="{}"><svg>{}{}</svg>)"
                  R"(<svg class="lines" viewBox="0 0 100 100" preserveAspectRatio="none">{}</svg></div>)",
                  escaped(title), grid(frame, logarithmic), marks, curves);
  return drawn;
}

}  // namespace upcast
