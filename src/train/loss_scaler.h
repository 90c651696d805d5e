// Dynamic loss scaling, as torch's GradScaler does it, but with a floor. When it is off the scale stays 1.
#pragma once

#include <cstdint>

#include "src/config/config.h"

namespace upcast {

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
