#include "src/report/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/arithmetic.h"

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

std::string curve(std::span<const ChartPoint> points, const Axis& x, const Axis& y) {
  const size_t group_size = kernels::divide_up(std::ssize(points), kMostPoints);
  std::string line, upper, lower, dots;
  for (size_t first = 0; first < points.size(); first += group_size) {
    const auto group = points.subspan(first, std::min(group_size, points.size() - first));
    const auto [least, most] = std::ranges::minmax(group, {}, &ChartPoint::value);
    double mean = 0;
    for (const ChartPoint& point : group) mean += point.value / static_cast<double>(group.size());
    const double at = x.pixel((group.front().step + group.back().step) / 2);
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

}  // namespace

std::string chart_svg(const std::vector<ChartPoint>& points, bool allow_logarithmic) {
  const auto [least, most] = std::ranges::minmax(points, {}, &ChartPoint::value);
  const bool logarithmic = allow_logarithmic && least.value > 0 && most.value > 1000 * least.value;
  const Axis x(points.front().step, points.back().step, false, /*whole=*/true, kLeft, kRight);
  const Axis y(least.value, most.value, logarithmic, /*whole=*/false, kBottom, kTop);
  return fmt::format(R"(<svg viewBox="0 0 {} {}" role="img">{}{}</svg>)", kWidth, kHeight,
                     grid(x, y, logarithmic), curve(points, x, y));
}

}  // namespace upcast
