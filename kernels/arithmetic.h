// The constants of kernels/scalar_rules.h for a dtype or an optimizer step.
#pragma once

#include <cmath>

#include "kernels/optimizer.h"
#include "kernels/scalar_rules.h"

namespace upcast::kernels {

constexpr FloatFormat float_format(at::ScalarType dtype) {
  switch (dtype) {
    case at::kBFloat16:
      return {0x1.FEp127F, 0x1p-126F, 0x1p-7F};
    case at::kHalf:
      return {65504.0F, 0x1p-14F, 0x1p-10F};
    case at::kFloat8_e4m3fn:
      return {448.0F, 0x1p-6F, 0x1p-3F};
    case at::kFloat8_e5m2:
      return {57344.0F, 0x1p-14F, 0x1p-2F};
    default:
      return {0x1.FFFFFEp127F, 0x1p-126F, 0x1p-23F};
  }
}

inline AdamCoefficients adam_coefficients(const AdamStep& step) {
  const auto t = static_cast<double>(step.step);
  return {.gradient_factor = static_cast<float>(step.gradient_factor),
          .first_rate = static_cast<float>(1 - step.beta1),
          .beta2 = static_cast<float>(step.beta2),
          .second_rate = static_cast<float>(1 - step.beta2),
          .decay = static_cast<float>(1 - step.learning_rate * step.weight_decay),
          .step_size = static_cast<float>(step.learning_rate / (1 - std::pow(step.beta1, t))),
          .second_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(step.beta2, t))),
          .eps = static_cast<float>(step.eps)};
}

}  // namespace upcast::kernels
