// The kernels of kernels/activation.h. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

// [tokens, heads, width], with any strides between tokens and between heads.
struct HeadsOf {
  Rows tokens;
  int64_t head_stride = 0;
};

// out = f(gate) * x, or f(gate) without `x`. With `d_out` it is the backward pass, and `out` is the gate's
// gradient.
struct GateArgs {
  HeadsOf gate;
  HeadsOf x;
  HeadsOf d_out;
  HeadsOf out;
  HeadsOf d_x;
  int64_t tokens;
  int64_t heads;
  int64_t width;
  Activation function;
};
void launch(const GateArgs& args);

struct ClampedSwigluArgs {
  Rows x;
  Rows d_out;  // set: the backward pass
  Rows out;
  int64_t tokens;
  int64_t width;  // of the forward result
};
void launch(const ClampedSwigluArgs& args);

}  // namespace upcast::kernels::cuda
