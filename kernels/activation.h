// The feed-forward activations, plain or gated (SwiGLU, GeGLU), and gates on their own. Tensors share one
// dtype, fp32 or bf16, and the maths is fp32. `spare` is as in AttentionSpec.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/scalar_rules.h"

namespace upcast::kernels {

// Gated: x is [tokens, 2 * width], the gate first, and the result is f(gate) * up. Otherwise f(x). `x` is
// contiguous.
using ActivationForward = at::Tensor(const at::Tensor& x, Activation function, bool gated, int64_t spare);

// The gradient of x, in a new tensor. `d_out` has any stride between tokens.
using ActivationBackward = at::Tensor(const at::Tensor& d_out, const at::Tensor& x, Activation function,
                                      bool gated, int64_t spare);

// The factors of f(gate) * x, or their gradients. Every tensor of a gate is [tokens, heads, width], with any
// strides between tokens and between heads.
struct Gated {
  at::Tensor gate;
  at::Tensor x;
};

using GateForward = void(const at::Tensor& out, const Gated& inputs, Activation function);

// Writes `gradients`. One of them may be `d_out`.
using GateBackward = void(const Gated& gradients, const at::Tensor& d_out, const Gated& inputs,
                          Activation function);

}  // namespace upcast::kernels
