// The kernels of kernels/cross_entropy.h. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

struct SoftmaxArgs {
  Rows logits;
  const int64_t* targets;
  float* result;
  int64_t tokens;
  int64_t width;
  float softcap;
};
void launch(const SoftmaxArgs& args);

}  // namespace upcast::kernels::cuda
