#include "src/report/axis.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace upcast {

Axis::Axis(double low, double high, bool logarithmic, bool whole)
    : logarithmic_(logarithmic), low_(position(low)), high_(position(high)) {
  if (high_ - low_ <= (whole ? 0 : 1e-3 * std::abs(high_))) {  // flat, to the digits that a label shows
    const double margin = whole || high_ == 0 ? 1 : std::abs(high_) / 10;
    low_ -= low_ == 0 ? 0 : margin;
    high_ += margin;
  }
  const double rough = std::max((high_ - low_) / 6, whole || logarithmic ? 1.0 : 0.0);
  const double power = std::pow(10, std::floor(std::log10(rough)));
  spacing_ = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
}

Axis Axis::of_steps(double first, double last) {
  return {first == 1 ? 0 : first, last, /*logarithmic=*/false, /*whole=*/true};
}

Axis Axis::of_values(double least, double most, bool logarithmic) {
  Axis axis(least, most, logarithmic, /*whole=*/false);
  axis.low_ = std::floor(axis.low_ / axis.spacing_) * axis.spacing_;
  axis.high_ = std::ceil(axis.high_ / axis.spacing_) * axis.spacing_;
  return axis;
}

double Axis::position(double value) const {
  return logarithmic_ ? std::log10(value) : value;
}

double Axis::share(double value) const {
  return (position(value) - low_) / (high_ - low_);
}

std::vector<double> Axis::ticks() const {
  constexpr double kRounding = 1e-6;
  std::vector<double> values;
  const double first = std::ceil(low_ / spacing_ - kRounding);
  for (int index = 0; first + index <= high_ / spacing_ + kRounding; ++index) {
    const double at = (first + index) * spacing_;
    values.push_back(logarithmic_ ? std::pow(10, at) : at);
  }
  return values;
}

std::string tick_label(double value) {
  const double size = std::abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-3)) {
    const double exponent = std::floor(std::log10(size) + 1e-9);
    return fmt::format("{:.4g}e{}", value / std::pow(10, exponent), exponent);
  }
  if (size >= 1e6) return fmt::format("{:.6g}M", value / 1e6);
  return size >= 1e3 ? fmt::format("{:.6g}k", value / 1e3) : fmt::format("{:.6g}", value);
}

}  // namespace upcast
