// The gradient norm's sum of squares, and AdamW, on a range of a flat buffer.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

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
