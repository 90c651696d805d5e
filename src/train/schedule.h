// The learning-rate schedule.
#pragma once

#include <cstdint>

#include "src/config/config.h"

namespace upcast {

// A setting in steps, which below 1 is a fraction of all the steps. That rounds up, as in transformers.
int64_t whole_steps(double steps, int64_t total_steps);

// A second warm-up, for a run that resumes under a changed schedule, as when it is extended.
struct Ramp {
  int64_t after_step = 0;
  // At the last of them, the rate has rejoined the schedule. 0: it stays at `from` until the first warm-up,
  // which has grown with the run, gets there.
  int64_t steps = 0;
  double from = 0;  // as a share of the peak rate
};

struct RateCurve {
  OptimizerConfig config;
  int64_t total_steps = 0;
  std::optional<Ramp> ramp;

  // The share of the peak rate. By transformers' formulas, the first update of a warm-up has 0. Steps count
  // from 1.
  double share(int64_t step) const;
  double rate(int64_t step) const { return config.learning_rate * share(step); }
  // Under wsd, the last step before the decay, from which the run is best extended.
  std::optional<int64_t> last_stable_step() const;
  // Throws InputError if the run is too short for its phases.
  void check() const;
};

// The warm-up for a switch from `before` to `after` after `step` updates. Nothing unless the
// rate would jump up, or wsd's would fall back into its warm-up.
std::optional<Ramp> ramp_between(const RateCurve& before, const RateCurve& after, int64_t step);

}  // namespace upcast
