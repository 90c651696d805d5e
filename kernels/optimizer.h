// The gradient norm and AdamW, on flat contiguous buffers. Values and gradients are fp32.
#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>

#include "kernels/scalar_rules.h"

namespace upcast::kernels {

// The sum of squares, taken in fp64, as fp64 [1] on the same device. No fp32 values can overflow it, so it is
// finite exactly when all of them are: it is the non-finite check as well as the norm. Equal inputs give
// equal bits, whatever the number of threads, because replicas clip by it and must stay identical.
using SumOfSquares = at::Tensor(const at::Tensor& values);

struct AdamStep {
  double gradient_factor = 1;  // unscales and clips
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  int64_t step = 1;  // from 1
};

// The fp32 constants of one step, bias corrections included, which every backend computes with.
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

// Moments in 8 bits share one scale per block of this many.
inline constexpr int64_t kMomentBlock = 256;

// fp32 `data` and no scales, or uint8 codes with an fp32 absmax per block: value = codebook[code] * absmax.
// The first moment uses the signed dynamic codebook and the second the unsigned one.
struct Moment {
  at::Tensor data;
  at::Tensor scales;
};

// torch.optim.AdamW on gradient * gradient_factor, in place. Each element's result has the same bits wherever
// it lies in the buffer and whatever the number of threads. With 8-bit moments the length is a multiple of
// kMomentBlock, and the update uses the new moments before they are rounded to the nearest code.
using AdamW = void(const at::Tensor& values, const at::Tensor& gradients, const Moment& first,
                   const Moment& second, const AdamStep& step);

}  // namespace upcast::kernels
