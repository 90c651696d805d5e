// Where a chart puts its values, and its ticks.
#pragma once

#include <string>
#include <vector>

namespace upcast {

class Axis {
 public:
  // From the first step to the last.
  static Axis of_steps(double first, double last);
  // From a tick at or below `least` to one at or above `most`.
  static Axis of_values(double least, double most, bool logarithmic);

  // 0 at the axis' start, and 1 at its end. NaN for a value that a logarithmic axis lacks.
  double share(double value) const;
  // At 1, 2 or 5 times a power of ten, and few enough for a phone.
  std::vector<double> ticks() const;

 private:
  Axis(double low, double high, bool logarithmic, bool whole);
  double position(double value) const;

  bool logarithmic_;
  double low_;  // positions, as is the next
  double high_;
  double spacing_ = 1;
};

// "0.25", "1e-5", "12k".
std::string tick_label(double value);

}  // namespace upcast
