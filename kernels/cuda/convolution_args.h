// The kernel of kernels/convolution.h. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

struct ConvolutionArgs {
  Rows x;
  Rows out;
  const float* taps;
  const float* bias;
  const int64_t* positions;
  int64_t tokens;
  int64_t width;
  int tap_count;
  bool backward;
};
void launch(const ConvolutionArgs& args);

}  // namespace upcast::kernels::cuda
