// The kernels of kernels/activation.h. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

enum class Function { silu, gelu, gelu_tanh, relu };

struct ActivationArgs {
  Array x;
  Rows d_out;  // set: the backward pass
  Rows out;
  int64_t tokens;
  int64_t width;  // of the forward result
  Function function;
  bool gated;
};
void launch(const ActivationArgs& args);

}  // namespace upcast::kernels::cuda
