// Rotary position embedding (RoPE), fused with the per-head RMSNorm (QK-norm) that some families
// apply before it.
#pragma once

#include "kernels/product.h"

namespace upcast::kernels {

struct Rotation {
  // fp32 [tokens, pairs]. The half-split layout: channel i is rotated with channel i + pairs. With partial
  // RoPE, channels from 2 * pairs on pass through.
  at::Tensor cos;
  at::Tensor sin;
  at::Tensor gain;  // [head_dim], as in NormWeights: RMSNorm each head first. Undefined: no norm
  float eps = 0;
  float gain_offset = 0;
};

// All tensors are [tokens, heads, head_dim] of one dtype, fp32 or bf16, dense in their last two dimensions
// and with any stride between tokens, as slices of a fused QKV product are. The maths is fp32.

// `out` may be `x`.
using RopeForward = void(const at::Tensor& out, const at::Tensor& x, const Rotation& rotation);

// Turns the gradient of `out` into that of `x`, in place. `x` is read only with a gain.
using RopeBackward = void(const at::Tensor& gradient, const at::Tensor& x, const Rotation& rotation);

struct HeadRotation {
  at::Tensor out;     // may be `in`
  at::Tensor in;      // forward: x. Backward: the gradient of the forward's result
  at::Tensor x;       // backward with a gain only
  Rotation rotation;  // without `cos`, the heads are only copied
};

// Either of the above, for queries, keys and values at once: at most three sets of heads.
using RotateHeads = void(std::span<const HeadRotation> heads, Direction direction);

}  // namespace upcast::kernels
