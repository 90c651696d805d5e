// Rotary position embedding, fused with the per-head RMSNorm that some families apply before it.
#pragma once

#include <ATen/core/Tensor.h>

namespace upcast::kernels {

struct Rotation {
  // fp32 [tokens, pairs]. Channel i turns with channel i + pairs; those from 2 * pairs on pass through.
  at::Tensor cos;
  at::Tensor sin;
  at::Tensor gain;  // fp32 [head_dim]: RMSNorm each head first. Undefined: no norm
  float eps = 0;
};

// All tensors are [tokens, heads, head_dim] of one dtype, fp32 or bf16, dense in their last two dimensions
// and with any stride between tokens, as slices of a fused QKV product are. The maths is fp32.

// `out` may be `x`.
using RopeForward = void(const at::Tensor& out, const at::Tensor& x, const Rotation& rotation);

// Turns the gradient of `out` into that of `x`, in place. `x` is read only with a gain.
using RopeBackward = void(const at::Tensor& gradient, const at::Tensor& x, const Rotation& rotation);

}  // namespace upcast::kernels
