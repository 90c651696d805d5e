#include "src/train/schedule.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace upcast {

int64_t total_steps(const TrainConfig& config, int64_t steps_per_epoch) {
  return config.max_steps.value_or(
      static_cast<int64_t>(std::ceil(config.epochs * static_cast<double>(steps_per_epoch))));
}

double learning_rate(const OptimizerConfig& config, int64_t step, int64_t total_steps) {
  const auto done = static_cast<double>(step - 1);
  const auto total = static_cast<double>(total_steps);
  const double warmup =
      config.warmup_steps < 1 ? std::ceil(config.warmup_steps * total) : config.warmup_steps;
  if (done < warmup) return config.learning_rate * (done / warmup);

  const double progress = (done - warmup) / std::max(1.0, total - warmup);
  if (config.schedule == Schedule::constant) return config.learning_rate;
  if (config.schedule == Schedule::linear) return config.learning_rate * std::max(0.0, 1 - progress);
  return config.learning_rate * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

bool LossScaler::back_off() {
  if (!enabled_ || state_.scale <= config_.minimum) return false;
  state_ = {std::max(state_.scale / 2, config_.minimum), 0};
  return true;
}

void LossScaler::count_clean_step() {
  if (!enabled_ || ++state_.clean_steps < config_.growth_interval) return;
  const bool can_grow = 2 * state_.scale <= std::numeric_limits<float>::max();
  state_ = {can_grow ? 2 * state_.scale : state_.scale, 0};
}

}  // namespace upcast
