// A run's learning rate and loss scale along the way.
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

// Dynamic loss scaling, as torch's GradScaler does it, but with a floor. When it is off the scale stays 1.
class LossScaler {
 public:
  struct State {
    double scale = 1;
    int64_t clean_steps = 0;  // since the scale last changed
  };

  LossScaler(const LossScaleConfig& config, bool enabled)
      : config_(config), enabled_(enabled), state_{enabled ? config.initial : 1} {}

  bool enabled() const { return enabled_; }
  double scale() const { return state_.scale; }
  const State& state() const { return state_; }
  void restore(const State& state) { state_ = state; }

  // After an overflow. False if the scale cannot go lower.
  bool back_off();
  void count_clean_step();

 private:
  LossScaleConfig config_;
  bool enabled_;
  State state_;
};

}  // namespace upcast
