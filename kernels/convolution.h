// The short causal convolution of recurrent layers: depthwise, and within each packed example.
#pragma once

#include "kernels/product.h"

namespace upcast::kernels {

// out[t] = bias + the sum over i of taps[last - i] * x[t - i], for those i that are at most positions[t].
struct Convolution {
  at::Tensor taps;       // fp32 [taps, channels]
  at::Tensor bias;       // fp32 [channels], or undefined
  at::Tensor positions;  // int64 [tokens], from 0 in each example
};

// Backward, `x` is the gradient of the forward's result, and `out` that of its input. Both are
// [tokens, channels] of one dtype, fp32 or bf16, with any stride between tokens. They do not overlap.
using Convolve = void(const at::Tensor& out, const at::Tensor& x, const Convolution& convolution,
                      Direction direction);

}  // namespace upcast::kernels
