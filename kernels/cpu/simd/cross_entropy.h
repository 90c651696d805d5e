// The softmax numerators and log-sum-exp terms of one token's logits.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

// Overwrites each logit with exp(z - largest) * dz/dlogit, and returns the sum of exp(z - largest).
float weigh_logits(const Rows logits, int64_t count, float largest, float softcap) {
  constexpr int64_t kRun = 1024;  // two levels of sums keep the error down over a whole vocabulary
  Vector sum = zeros();
  for (int64_t first = 0; first < count; first += kRun) {
    Vector partial = zeros();
    for (int64_t i = first, end = std::min(count, first + kRun); i < end; i += kLanes) {
      Vector z = load(logits, i, count - i);
      Vector slope = splat(1);
      if (softcap > 0) {
        const Vector t = tanh(z * splat(1 / softcap));
        z = t * splat(softcap);
        slope = hn::NegMulAdd(t, t, slope);
      }
      const Vector weight = exp_of_negative(first_lanes(z - splat(largest), count - i, splat(-kInfinity)));
      partial = partial + weight;
      store(weight * slope, logits, i, count - i);
    }
    sum = sum + partial;
  }
  return total(sum);
}

void softmax(const Rows logits, int64_t width, int64_t target, float softcap, float* stats) {
  const auto cap = [&](float logit) HWY_ATTR {
    return softcap > 0 ? hn::GetLane(tanh(splat(logit * (1 / softcap)))) * softcap : logit;
  };
  Vector maxima = splat(-kInfinity);
  for (int64_t i = 0; i < width; i += kLanes) {
    maxima = hn::Max(maxima, first_lanes(load(logits, i, width - i), width - i, maxima));
  }
  const float raw_largest = hn::GetLane(hn::MaxOfLanes(kF32, maxima));
  const float largest = cap(raw_largest);
  const bool has_target = target >= 0 && target < width;
  stats[0] = largest;
  stats[2] = has_target ? cap(hn::GetLane(load(logits, target, 1))) : 0;
  // A NaN or +inf that the cap hides, or that is the target's, must still reach the sum.
  stats[1] = std::isnan(stats[2]) ? stats[2] : raw_largest * 0;
  stats[1] += weigh_logits(logits, has_target ? target : width, largest, softcap);
  if (!has_target) return;
  store(zeros(), logits, target, 1);
  stats[1] += weigh_logits(logits.at(0, target + 1), width - target - 1, largest, softcap);
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
