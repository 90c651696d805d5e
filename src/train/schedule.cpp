#include "src/train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "src/support/error.h"

namespace upcast {
namespace {

double warmup_of(const RateCurve& curve) {
  return static_cast<double>(whole_steps(curve.config.warmup_steps, curve.total_steps));
}

double decayed(DecayType type, double progress) {
  if (type == DecayType::cosine) return (1 + std::cos(std::numbers::pi * progress)) / 2;
  return std::max(0.0, 1 - (type == DecayType::linear ? progress : std::sqrt(progress)));
}

double scheduled_share(const RateCurve& curve, int64_t step) {
  const auto done = static_cast<double>(step - 1);
  const double warmup = warmup_of(curve);
  const OptimizerConfig& config = curve.config;
  const bool is_wsd = config.schedule == Schedule::wsd;
  const auto above_floor = [&](double share) {
    return share * (1 - config.min_lr_ratio) + config.min_lr_ratio;
  };
  if (done < warmup) return is_wsd ? above_floor(done / warmup) : done / warmup;

  const double start = is_wsd ? static_cast<double>(curve.last_stable_step().value()) : warmup;
  if (config.schedule == Schedule::constant || done < start) return 1;
  const double progress = (done - start) / std::max(1.0, static_cast<double>(curve.total_steps) - start);
  const DecayType own = config.schedule == Schedule::linear ? DecayType::linear : DecayType::cosine;
  return above_floor(decayed(is_wsd ? config.decay_type : own, progress));
}

}  // namespace

int64_t whole_steps(double steps, int64_t total_steps) {
  return static_cast<int64_t>(steps < 1 ? std::ceil(steps * static_cast<double>(total_steps)) : steps);
}

std::optional<int64_t> RateCurve::last_stable_step() const {
  if (config.schedule != Schedule::wsd) return std::nullopt;
  return std::max(total_steps - whole_steps(config.decay_steps, total_steps),
                  whole_steps(config.warmup_steps, total_steps));
}

void RateCurve::check() const {
  const int64_t warmup = whole_steps(config.warmup_steps, total_steps);
  const int64_t decay = whole_steps(config.decay_steps, total_steps);
  // Two fractions may overlap only because they round up. The decay then gives way.
  const bool fractions_fit = config.warmup_steps + config.decay_steps <= 1;
  if (config.schedule != Schedule::wsd || warmup + decay <= total_steps || fractions_fit) return;
  throw InputError(
      "optimizer.warmup_steps and optimizer.decay_steps make {} and {} steps, and the run has only {}. Lower "
      "them, give them as fractions of the run, or train for longer",
      warmup, decay, total_steps);
}

// A ramp rises geometrically: from nearly 0, a linear ramp's first step would itself multiply
// the rate many times.
double RateCurve::share(int64_t step) const {
  const double scheduled = scheduled_share(*this, step);
  if (ramp && ramp->steps == 0 && static_cast<double>(step) <= warmup_of(*this))
    return std::max(scheduled, ramp->from);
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
  const bool is_warming_up = static_cast<double>(step) < warmup_of(after);
  if (after.config.schedule == Schedule::wsd && is_warming_up && next < last) return Ramp{step, 0, last};
  if (next <= kJump * last) return std::nullopt;

  const double from = std::max(last, kDeepest * next);
  const double wanted =
      std::max({warmup_of(after), std::ceil(std::log2(next / from)), std::min(left / 10, kLongest)});
  return Ramp{step, static_cast<int64_t>(std::max(2.0, std::min(wanted, left / 2))), from};
}

}  // namespace upcast
