// A run's learning rate along the way.
#pragma once

#include <cstdint>

#include "src/config/config.h"

namespace upcast {

// A second warm-up, for a run whose curve was moved while it was stopped.
struct Ramp {
  int64_t after_step = 0;
  int64_t steps = 0;  // the last of them is on the curve
  double from = 0;    // as a share of the peak rate
};

struct RateCurve {
  OptimizerConfig config;
  int64_t total_steps = 0;
  std::optional<Ramp> ramp;

  // The share of the peak rate. By transformers' formulas, the first update of a warm-up has 0. Steps count
  // from 1.
  double share(int64_t step) const;
  double rate(int64_t step) const { return config.learning_rate * share(step); }
};

// What leads from `before` to `after` once `step` updates are done, if the rate would otherwise jump up.
std::optional<Ramp> ramp_between(const RateCurve& before, const RateCurve& after, int64_t step);

}  // namespace upcast
