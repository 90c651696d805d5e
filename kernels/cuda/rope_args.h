// The kernels of kernels/rope.h. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

// A HeadRotation.
struct RopeHeads {
  Rows out;
  Rows in;
  Rows x;
  const float* cos;
  const float* sin;
  Gain gain;
  float eps;
  int64_t tokens;
  int heads;
  int head_dim;
  int pairs;
};

struct RopeArgs {
  static constexpr int kMost = 3;
  RopeHeads sets[kMost];
  int count;
  bool backward;
};
void launch(const RopeArgs& args);

}  // namespace upcast::kernels::cuda
