// Vectorised exp, tanh and the activations, to about one unit in the last place. Each propagates a NaN. Only
// exp of a non-positive number is ever needed, which halves the work of a general one.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

// exp(x) = power * (1 + fraction)
struct Exponential {
  Vector power;
  Vector fraction;
};

// For x up to 0. Results below the normal range are 0.
HWY_INLINE Exponential exponential(Vector x) {
  // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
  const Vector shifter = splat(0x1.8p23F + 127);
  const Vector lowest = splat(-88);  // its exponent field is 0
  x = hn::IfThenElse(x < lowest, lowest, x);
  const Vector shifted = hn::MulAdd(x, splat(1.44269504F), shifter);
  const Vector n = shifted - shifter;
  const Vector r = hn::NegMulAdd(n, splat(-1.90465430e-9F), hn::NegMulAdd(n, splat(0.693147182F), x));
  Vector series = hn::MulAdd(r, splat(1.0F / 5040), splat(1.0F / 720));
  series = hn::MulAdd(series, r, splat(1.0F / 120));
  series = hn::MulAdd(series, r, splat(1.0F / 24));
  series = hn::MulAdd(series, r, splat(1.0F / 6));
  series = hn::MulAdd(series, r, splat(0.5F));
  series = hn::MulAdd(series, r, splat(1));
  return {from_bits(hn::ShiftLeft<23>(bits_of(shifted))), series * r};
}

HWY_INLINE Vector exp_of_negative(Vector x) {
  const Exponential e = exponential(x);
  return hn::MulAdd(e.power, e.fraction, e.power);
}

HWY_INLINE Vector tanh(Vector x) {
  const Exponential e = exponential(hn::Abs(x) * splat(-2));
  const Vector less_one = hn::MulAdd(e.power, e.fraction, e.power - splat(1));
  return hn::CopySign(less_one / (less_one + splat(2)), x);
}

struct Curve {
  Vector value;
  Vector slope;
};

HWY_INLINE Curve sigmoid(Vector x) {
  const Vector e = exp_of_negative(hn::Neg(hn::Abs(x)));
  const Vector upper = splat(1) / (splat(1) + e);
  const Vector lower = e * upper;
  return {hn::IfThenElse(x < zeros(), lower, upper), upper * lower};
}

// The normal distribution function, from Abramowitz and Stegun's 7.1.26: within 1e-7.
HWY_INLINE Curve normal_distribution(Vector x) {
  const Vector bell = exp_of_negative(x * x * splat(-0.5F));
  const Vector t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.3275911F * 0.70710678F), splat(1));
  Vector series = hn::MulAdd(t, splat(1.061405429F), splat(-1.453152027F));
  series = hn::MulAdd(series, t, splat(1.421413741F));
  series = hn::MulAdd(series, t, splat(-0.284496736F));
  series = hn::MulAdd(series, t, splat(0.254829592F));
  const Vector tail = series * t * bell * splat(0.5F);
  return {hn::IfThenElse(x < zeros(), tail, splat(1) - tail), bell * splat(0.39894228F)};
}

// Most activations are x times a gate that rises from 0 to 1.
HWY_INLINE Curve activate(Activation function, Vector x) {
  Curve gate{x, x};
  if (function == Activation::silu) {
    gate = sigmoid(x);
  } else if (function == Activation::gelu) {
    gate = normal_distribution(x);
  } else if (function == Activation::gelu_tanh) {
    constexpr float kLinear = 2 * 0.79788456F;  // (1 + tanh(u)) / 2 = sigmoid(2 u)
    constexpr float kCubic = kLinear * 0.044715F;
    gate = sigmoid(x * hn::MulAdd(x * x, splat(kCubic), splat(kLinear)));
    gate.slope = gate.slope * hn::MulAdd(x * x, splat(3 * kCubic), splat(kLinear));
  } else if (function == Activation::sigmoid) {
    return sigmoid(x);
  } else if (function == Activation::identity) {
    return {x, splat(1)};
  } else {
    const Vector positive = hn::IfThenZeroElse(x <= zeros(), x);
    if (function == Activation::relu_squared) return {positive * positive, positive + positive};
    return {positive, hn::IfThenZeroElse(x <= zeros(), splat(1))};
  }
  return {x * gate.value, hn::MulAdd(x, gate.slope, gate.value)};
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
