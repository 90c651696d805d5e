// Scalar rules that every backend shares, so that all of them round in the same places.
// nvcc compiles this file, so it includes no ATen.
#pragma once

#include <c10/macros/Macros.h>
#include <c10/util/floating_point_utils.h>

#include <cmath>
#include <cstdint>

namespace upcast::kernels {

// Adapters store a hash of these numbers, so new ones go at the end.
enum class Activation {
  silu,
  gelu,
  gelu_tanh,
  relu,
  relu_squared,
  sigmoid,
  identity,
  // gpt-oss's, which is always gated. Its input has gate and up in turn, and not in halves. With g the gate
  // clamped from above and u the other clamped on both sides, it gives g * sigmoid(kSwigluSlope * g) * (u +
  // 1).
  clamped_swiglu,
};

inline constexpr float kSwigluLimit = 7;
inline constexpr float kSwigluSlope = 1.702F;

// Added to the sum of a token's routing weights before they are divided by it. Sigmoids can all underflow.
inline constexpr float kLeastRoutingSum = 1e-20F;

// Dynamic per-row scaling for fp16 and fp8 GEMMs: a row is multiplied by a power of two before it is rounded.
// That is exact, so the scale costs no precision, an unscaled e4m3fn weight keeps its value, and devices
// cannot disagree about a division.
enum class RowScaling {
  fp16,     // the largest magnitude lands in [2^14, 2^15)
  fp16_up,  // the same, but the scale is at least 1
  fp8,      // the largest magnitude lands in (224, 448]
};

// Computes the scale from the bits of the row's absmax: its biased exponent is offset - ((bits + carry) >>
// 23), clamped to [lowest, kHighest].
struct RowScaleRule {
  static constexpr int32_t kHighest = 253;  // keeps 1 / scale a normal number
  int32_t carry;
  int32_t offset;
  int32_t lowest;
};

C10_HOST_DEVICE constexpr RowScaleRule row_scale_rule(RowScaling scaling) {
  // The carry takes mantissas above 1.75, which is 448's, to the next exponent.
  if (scaling == RowScaling::fp8) return {0x1FFFFF, 2 * 127 + 8, 1};
  return {0, 2 * 127 + 14, scaling == RowScaling::fp16_up ? 127 : 1};
}

// `largest` is the row's largest magnitude. The scale is finite and positive whatever that is.
C10_HOST_DEVICE inline float row_scale(float largest, RowScaling scaling) {
  const RowScaleRule rule = row_scale_rule(scaling);
  const uint32_t bits = c10::detail::fp32_to_bits(largest) & 0x7FFFFFFFU;
  int32_t exponent = rule.offset - static_cast<int32_t>((bits + rule.carry) >> 23);
  exponent = exponent < rule.lowest ? rule.lowest : exponent;
  exponent = exponent > RowScaleRule::kHighest ? RowScaleRule::kHighest : exponent;
  return c10::detail::fp32_from_bits(static_cast<uint32_t>(exponent) << 23);
}

struct FloatFormat {
  float largest;
  float smallest_normal;
  float epsilon;  // the spacing of values in [1, 2)
};

// Stochastic rounding of `value`, which is within the format's range. `unit` is uniform in [0, 1). It rounds
// away from zero if `unit` is below the fraction of a step by which `value` exceeds its inner neighbour.
// Every operation is exact.
C10_HOST_DEVICE inline float round_stochastically(float value, FloatFormat format, float unit) {
  const float power = c10::detail::fp32_from_bits(c10::detail::fp32_to_bits(value) & 0x7F800000U);
  const float spacing = fmaxf(power, format.smallest_normal) * format.epsilon;
  const float steps = fabsf(value) / spacing;
  const float whole = floorf(steps);
  return copysignf((whole + (unit < steps - whole ? 1.0F : 0.0F)) * spacing, value);
}

// With g = gradient * gradient_factor:
//   m += (g - m) * first_rate;  v = v * beta2 + g * g * second_rate;
//   value = value * decay - step_size * (m / (sqrt(v) * second_correction + eps))
struct AdamCoefficients {
  float gradient_factor;
  float first_rate;
  float beta2;
  float second_rate;
  float decay;
  float step_size;
  float second_correction;
  float eps;
};

}  // namespace upcast::kernels
