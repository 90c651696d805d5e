// The kernels of kernels/optimizer.h. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

struct SumOfSquaresArgs {
  static constexpr int kPartials = 1024;
  const float* values;
  int64_t size;
  double* partials;  // scratch
  double* result;
};
void launch(const SumOfSquaresArgs& args);

struct MomentArray {
  void* data;     // fp32, or 8-bit codes
  float* scales;  // set with codes
};

struct AdamArgs {
  static constexpr int kBlock = 256;  // codes per scale
  float* values;
  const float* gradients;
  MomentArray first;
  MomentArray second;
  const Codebooks* codebooks;
  int64_t size;
  AdamCoefficients coefficients;
};
void launch(const AdamArgs& args);

}  // namespace upcast::kernels::cuda
