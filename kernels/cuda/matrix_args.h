// The kernels of kernels/matrix.h. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

struct WidenArgs {
  Source source;
  Array out;
};
void launch(const WidenArgs& args);

struct MergeArgs {
  Source source;
  const float* delta;
  Array out;
  FloatFormat format;
  bool stochastic;
  uint64_t key;
};
void launch(const MergeArgs& args);

}  // namespace upcast::kernels::cuda
