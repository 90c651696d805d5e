// The kernels of kernels/norm.h. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

struct NormForwardArgs {
  Array x;
  Array branch;
  Gain gain;
  Array bias;
  float* sum;  // written only with a branch
  Rows out;
  float* stats;
  int64_t tokens;
  int64_t width;
  bool centered;
  float eps;
};
void launch(const NormForwardArgs& args);

struct NormBackwardArgs {
  Rows d_out;
  const float* d_sum;
  Array sum;
  const float* stats;
  Gain gain;
  float* gradient;
  Rows rounded;
  int64_t tokens;
  int64_t width;
  bool centered;
};
void launch(const NormBackwardArgs& args);

}  // namespace upcast::kernels::cuda
