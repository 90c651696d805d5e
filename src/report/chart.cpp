#include "src/report/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/arithmetic.h"
#include "src/report/markup.h"

namespace upcast {
namespace {

constexpr double kWidth = 460;
constexpr double kHeight = 230;
constexpr double kLeft = 62;
constexpr double kRight = kWidth - 22;
constexpr double kTop = 10;
constexpr double kBottom = kHeight - 36;
constexpr size_t kMostPoints = 400;
constexpr size_t kMostDots = 40;

// Maps values to pixels. Its ends are ticks, which lie at 1, 2 or 5 times a power of ten.
class Axis {
 public:
  Axis(double low, double high, bool logarithmic, bool whole, double from_pixel, double to_pixel)
      : logarithmic_(logarithmic), from_pixel_(from_pixel), to_pixel_(to_pixel) {
    low = position(low);
    high = position(high);
    if (high - low <= 1e-4 * std::abs(high)) {  // flat, to the digits that a label shows
      const double margin = whole || high == 0 ? 1 : std::abs(high) / 10;
      low -= low == 0 ? 0 : margin;
      high += margin;
    }
    const double rough = std::max((high - low) / 5, whole || logarithmic ? 1.0 : 0.0);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    spacing_ = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    first_ = std::floor(low / spacing_);
    intervals_ = std::max(1, static_cast<int>(std::ceil(high / spacing_) - first_));
  }

  double pixel(double value) const {
    return from_pixel_ + (position(value) / spacing_ - first_) / intervals_ * (to_pixel_ - from_pixel_);
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (int index = 0; index <= intervals_; ++index) {
      const double at = (first_ + index) * spacing_;
      values.push_back(logarithmic_ ? std::pow(10, at) : at);
    }
    return values;
  }

 private:
  double position(double value) const { return logarithmic_ ? std::log10(value) : value; }

  bool logarithmic_;
  double from_pixel_;
  double to_pixel_;
  double spacing_ = 1;
  double first_ = 0;  // in units of spacing_
  int intervals_ = 1;
};

std::string grid(const Axis& x, const Axis& y, bool logarithmic) {
  std::string svg;
  for (const double value : y.ticks()) {
    svg += fmt::format(R"(<path class="grid" d="M{} {:.1f}H{}"/>)", kLeft, y.pixel(value), kRight);
    svg += fmt::format(R"(<text x="{}" y="{:.1f}" text-anchor="end">{:.6g}</text>)", kLeft - 6,
                       y.pixel(value) + 4, value);
  }
  for (const double step : x.ticks()) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:.0f}</text>)", x.pixel(step),
                       kBottom + 16, step);
  }
  return svg + fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">step{}</text>)", (kLeft + kRight) / 2,
                           kHeight - 4, logarithmic ? " (values on a log scale)" : "");
}

ChartPoint mean_of(std::span<const ChartPoint> group) {
  double mean = 0;
  for (const ChartPoint& point : group) mean += point.value / static_cast<double>(group.size());
  return {(group.front().step + group.back().step) / 2, mean};
}

std::string curve(std::span<const ChartPoint> points, const Axis& x, const Axis& y) {
  const size_t group_size = kernels::divide_up(std::ssize(points), kMostPoints);
  std::string line, upper, lower, dots;
  for (size_t first = 0; first < points.size(); first += group_size) {
    const auto group = points.subspan(first, std::min(group_size, points.size() - first));
    const auto [least, most] = std::ranges::minmax(group, {}, &ChartPoint::value);
    const auto [step, mean] = mean_of(group);
    const double at = x.pixel(step);
    const auto vertex = [&](double value) { return fmt::format("{:.1f},{:.1f} ", at, y.pixel(value)); };
    line += vertex(mean);
    upper += vertex(most.value);
    lower.insert(0, vertex(least.value));
    if (points.size() <= kMostDots) {
      dots +=
          fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"><title>step {}: {:.6g}</title></circle>)",
                      at, y.pixel(mean), group.front().step, mean);
    }
  }
  const std::string band = group_size > 1 ? fmt::format(R"(<polygon points="{}{}"/>)", upper, lower) : "";
  return fmt::format(R"({}<polyline points="{}"/>{})", band, line, dots);
}

bool spans_magnitudes(double least, double most) {
  return least > 0 && most > 1000 * least;
}

// The least and the greatest value that an overlay has room for.
std::pair<double, double> range_of(const std::vector<ChartLine>& lines, bool without_spikes) {
  const bool all = std::ranges::none_of(lines, &ChartLine::sets_scale);
  std::vector<double> values;
  double highest_start = -HUGE_VAL;
  for (const ChartLine& line : lines) {
    if (!all && !line.sets_scale) continue;
    highest_start = std::max(highest_start, line.points.front().value);
    for (const ChartPoint& point : line.points) values.push_back(point.value);
  }
  std::ranges::sort(values);
  if (!without_spikes) return {values.front(), values.back()};
  // A spike is among the top twentieth of the values, and would squeeze the rest into a third of the height.
  const double usual = std::max(highest_start, values[values.size() - 1 - values.size() / 20]);
  return {values.front(), *std::prev(std::ranges::upper_bound(values, usual + 2 * (usual - values.front())))};
}

// Sets `leaves_frame` if a point lies above or below the axis.
std::string overlaid_line(const ChartLine& line, const Axis& x, const Axis& y, bool dotted,
                          bool& leaves_frame) {
  constexpr double kFar = 1e4;  // browsers drop a line whose coordinates are huge
  std::string vertices, dots;
  for (const auto& [step, value] : line.points) {
    const double exact = y.pixel(value);
    const double height = std::isnan(exact) ? kFar : std::clamp(exact, -kFar, kFar);
    leaves_frame |= height < kTop - 1 || height > kBottom + 1;
    vertices += fmt::format("{:.1f},{:.1f} ", x.pixel(step), height);
    if (dotted) dots += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2"/>)", x.pixel(step), height);
  }
  return fmt::format(R"(<g class="{}"><title>{}</title><polyline points="{}"/>{}</g>)", line.classes,
                     escaped(line.name), vertices, dots);
}

}  // namespace

std::string chart_svg(const std::vector<ChartPoint>& points, bool allow_logarithmic) {
  const auto [least, most] = std::ranges::minmax(points, {}, &ChartPoint::value);
  const bool logarithmic = allow_logarithmic && spans_magnitudes(least.value, most.value);
  const Axis x(points.front().step, points.back().step, false, /*whole=*/true, kLeft, kRight);
  const Axis y(least.value, most.value, logarithmic, /*whole=*/false, kBottom, kTop);
  return fmt::format(R"(<svg viewBox="0 0 {} {}" role="img">{}{}</svg>)", kWidth, kHeight,
                     grid(x, y, logarithmic), curve(points, x, y));
}

std::vector<ChartPoint> thinned(const std::vector<ChartPoint>& points, size_t most) {
  if (points.size() <= most) return points;
  const auto inner = std::span(points).subspan(1);
  const size_t groups = most - 1;
  std::vector<ChartPoint> means = {points.front()};
  for (size_t group = 0; group < groups; ++group) {
    const size_t first = inner.size() * group / groups;
    means.push_back(mean_of(inner.subspan(first, inner.size() * (group + 1) / groups - first)));
  }
  return means;
}

Overlay overlay_svg(const std::vector<ChartLine>& lines, bool allow_logarithmic) {
  constexpr size_t kMostDottedPoints = 120;  // of all the lines together
  double first_step = HUGE_VAL;
  double last_step = -HUGE_VAL;
  size_t points = 0;
  for (const ChartLine& line : lines) {
    first_step = std::min(first_step, line.points.front().step);
    last_step = std::max(last_step, line.points.back().step);
    points += line.points.size();
  }
  const auto [least, most] = range_of(lines, allow_logarithmic);
  const bool logarithmic = allow_logarithmic && spans_magnitudes(least, most);
  const Axis x(first_step, last_step, false, /*whole=*/true, kLeft, kRight);
  const Axis y(least, most, logarithmic, /*whole=*/false, kBottom, kTop);

  Overlay overlay;
  std::string drawn;
  for (const ChartLine& line : lines) {
    bool leaves_frame = false;
    drawn += overlaid_line(line, x, y, points <= kMostDottedPoints || line.points.size() == 1, leaves_frame);
    overlay.lines_cut_off += leaves_frame ? 1 : 0;
  }
  // The inner element cuts the lines off, just outside the axis.
  overlay.svg = fmt::format(
      R"(<svg viewBox="0 0 {0} {1}" role="img">{2}<svg y="{3}" width="{0}" height="{4}" viewBox="0 {3} {0} {4}">{5}</svg></svg>)",
      kWidth, kHeight, grid(x, y, logarithmic), kTop - 3, kBottom - kTop + 6, drawn);
  return overlay;
}

}  // namespace upcast
