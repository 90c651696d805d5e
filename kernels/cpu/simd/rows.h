// One token of each operation between the products, and the optimizer's loops.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

void norm_forward(const NormRow norm, Rows x, const Rows branch, const Rows sum, const Rows out,
                  float* stats) {
  const int64_t width = norm.width;
  Vector values = zeros();
  Vector squares = zeros();
  for (int64_t i = 0; i < width; i += kLanes) {
    Vector v = load(x, i, width - i);
    if (branch.data) {
      v = v + load(branch, i, width - i);
      store(v, sum, i, width - i);
    }
    values = values + v;
    squares = hn::MulAdd(v, v, squares);
  }
  if (branch.data) x = sum;
  stats[0] = norm.centered ? total(values) / static_cast<float>(width) : 0;
  const Vector mean = splat(stats[0]);
  if (norm.centered) {
    squares = zeros();
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vector v = first_lanes(load(x, i, width - i) - mean, width - i, zeros());
      squares = hn::MulAdd(v, v, squares);
    }
  }
  stats[1] = 1 / std::sqrt(total(squares) / static_cast<float>(width) + norm.eps);
  if (!out.data) return;
  const Vector inverse = splat(stats[1]);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vector bias = norm.bias ? load(norm.bias + i, width - i) : zeros();
    const Vector normed = (load(x, i, width - i) - mean) * inverse;
    store(hn::MulAdd(normed, load(norm.gain + i, width - i), bias), out, i, width - i);
  }
}

void norm_backward(const NormRow norm, const Rows d_out, const Rows d_sum, const Rows sum, const float* stats,
                   const Rows d_x) {
  const int64_t width = norm.width;
  const Vector mean = splat(stats[0]);
  const Vector inverse = splat(stats[1]);
  Vector plain = zeros();
  Vector weighted = zeros();
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vector d_normed = load(d_out, i, width - i) * load(norm.gain + i, width - i);
    plain = plain + d_normed;
    weighted = hn::MulAdd(d_normed, (load(sum, i, width - i) - mean) * inverse, weighted);
  }
  const Vector shift = splat(norm.centered ? total(plain) / static_cast<float>(width) : 0);
  const Vector along = splat(total(weighted) / static_cast<float>(width));
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vector d_normed = load(d_out, i, width - i) * load(norm.gain + i, width - i);
    const Vector across = hn::NegMulAdd((load(sum, i, width - i) - mean) * inverse, along, d_normed - shift);
    store(hn::MulAdd(across, inverse, d_sum.data ? load(d_sum, i, width - i) : zeros()), d_x, i, width - i);
  }
}

void rotate(const Rows x, const Rows out, int64_t heads, int64_t width, const float* cos, const float* sin,
            int64_t pairs, float sign) {
  for (int64_t head = 0; head < heads; ++head) {
    const Rows from = x.at(head);
    const Rows to = out.at(head);
    for (int64_t i = 0; i < pairs; i += kLanes) {
      const int64_t left = pairs - i;
      const Vector c = load(cos + i, left);
      const Vector s = load(sin + i, left) * splat(sign);
      const Vector low = load(from, i, left);
      const Vector high = load(from, pairs + i, left);
      store(hn::NegMulAdd(high, s, low * c), to, i, left);
      store(hn::MulAdd(low, s, high * c), to, pairs + i, left);
    }
    if (from.data == to.data) continue;
    for (int64_t i = 2 * pairs; i < width; i += kLanes) store(load(from, i, width - i), to, i, width - i);
  }
}

void activation_forward(Activation function, bool gated, int64_t width, const Rows x, const Rows out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    prefetch_below(x, i);
    prefetch_below(out, i);
    if (gated) prefetch_below(x, width + i);
    const Vector value = activate(function, load(x, i, width - i)).value;
    store(gated ? value * load(x, width + i, width - i) : value, out, i, width - i);
  }
}

void activation_backward(Activation function, bool gated, int64_t width, const Rows x, const Rows d_out,
                         const Rows d_x) {
  for (int64_t i = 0; i < width; i += kLanes) {
    prefetch_below(x, i);
    prefetch_below(d_out, i);
    prefetch_below(d_x, i);
    const Curve curve = activate(function, load(x, i, width - i));
    Vector gradient = load(d_out, i, width - i);
    if (gated) {
      prefetch_below(x, width + i);
      prefetch_below(d_x, width + i);
      store(gradient * curve.value, d_x, width + i, width - i);
      gradient = gradient * load(x, width + i, width - i);
    }
    store(gradient * curve.slope, d_x, i, width - i);
  }
}

// Overwrites the logits with their weights, and returns the sum of exp(z - largest).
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

void dropout(const Rows x, const Rows out, int64_t width, uint64_t key, float probability) {
  const Vector factor = splat(1 / (1 - probability));
  float units[kUnitBatch];
  for (int64_t first = 0; first < width; first += kUnitBatch) {
    const int64_t end = std::min(width, first + kUnitBatch);
    draw_units(key, first, end - first, units);
    for (int64_t i = first; i < end; i += kLanes) {
      const auto dropped = load(units + (i - first)) < splat(probability);
      store(hn::IfThenZeroElse(dropped, load(x, i, end - i) * factor), out, i, end - i);
    }
  }
}

// The compiler vectorises this. The number of sums is fixed, so the result does not depend on the width.
double sum_of_squares(const float* values, int64_t count) {
  constexpr int64_t kSums = 32;
  double sums[kSums] = {};
  int64_t i = 0;
  for (; i + kSums <= count; i += kSums) {
    for (int64_t j = 0; j < kSums; ++j) sums[j] += static_cast<double>(values[i + j]) * values[i + j];
  }
  double sum = 0;
  for (; i < count; ++i) sum += static_cast<double>(values[i]) * values[i];
  for (const double part : sums) sum += part;
  return sum;
}

void adamw(const AdamCoefficients c, int64_t count, float* values, const float* gradients, float* first,
           float* second) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t left = count - i;
    const Vector g = load(gradients + i, left) * splat(c.gradient_factor);
    Vector m = load(first + i, left);
    m = m + (g - m) * splat(c.first_rate);
    const Vector v = load(second + i, left) * splat(c.beta2) + g * g * splat(c.second_rate);
    const Vector change = m / (hn::Sqrt(v) * splat(c.second_correction) + splat(c.eps)) * splat(c.step_size);
    store(load(values + i, left) * splat(c.decay) - change, values + i, left);
    store(m, first + i, left);
    store(v, second + i, left);
  }
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
