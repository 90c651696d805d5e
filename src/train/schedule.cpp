#include "src/train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace upcast {
namespace {

double warmup_of(const RateCurve& curve) {
  return static_cast<double>(whole_steps(curve.config.warmup_steps, curve.total_steps));
}

double scheduled_share(const RateCurve& curve, int64_t step) {
  const auto done = static_cast<double>(step - 1);
  const double warmup = warmup_of(curve);
  if (done < warmup) return done / warmup;

  const double progress = (done - warmup) / std::max(1.0, static_cast<double>(curve.total_steps) - warmup);
  if (curve.config.schedule == Schedule::constant) return 1;
  if (curve.config.schedule == Schedule::linear) return std::max(0.0, 1 - progress);
  return (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace

int64_t whole_steps(double steps, int64_t total_steps) {
  return static_cast<int64_t>(steps < 1 ? std::ceil(steps * static_cast<double>(total_steps)) : steps);
}

// A ramp rises geometrically: from nearly 0, a linear ramp's first step would itself multiply
// the rate many times.
double RateCurve::share(int64_t step) const {
  const double scheduled = scheduled_share(*this, step);
  if (!ramp || step >= ramp->after_step + ramp->steps || scheduled <= ramp->from) return scheduled;
  const double done = static_cast<double>(step - ramp->after_step) / static_cast<double>(ramp->steps);
  return ramp->from * std::pow(scheduled / ramp->from, done);
}

std::optional<Ramp> ramp_between(const RateCurve& before, const RateCurve& after, int64_t step) {
  constexpr double kJump = 1.5;
  constexpr double kDeepest = 1.0 / 1024;  // of the new curve: lower rates would only waste steps
  constexpr double kLongest = 100;         // steps, unless the first warm-up was longer
  const auto left = static_cast<double>(after.total_steps - step);
  if (step == 0 || left < 1) return std::nullopt;
  const double last = std::max(before.share(step), step < before.total_steps ? before.share(step + 1) : 0);
  const double next = scheduled_share(after, step + 1);
  if (next <= kJump * last) return std::nullopt;

  const double from = std::max(last, kDeepest * next);
  const double wanted =
      std::max({warmup_of(after), std::ceil(std::log2(next / from)), std::min(left / 10, kLongest)});
  return Ramp{step, static_cast<int64_t>(std::max(2.0, std::min(wanted, left / 2))), from};
}

}  // namespace upcast
