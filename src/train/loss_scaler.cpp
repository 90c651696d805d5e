#include "src/train/loss_scaler.h"

#include <algorithm>
#include <limits>

namespace upcast {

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
