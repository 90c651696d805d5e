// The feed-forward activations, plain or gated (SwiGLU, GeGLU). Tensors share one dtype, fp32 or
// bf16, and the maths is fp32. `x` is contiguous, `d_out` has any stride between tokens, and `spare`
// is as in AttentionSpec.
#pragma once

#include <ATen/core/Tensor.h>

namespace upcast::kernels {

enum class Activation { silu, gelu, gelu_tanh, relu };

// Gated: x is [tokens, 2 * width], the gate first, and the result is f(gate) * up. Otherwise f(x).
using ActivationForward = at::Tensor(const at::Tensor& x, Activation function, bool gated, int64_t spare);

// The gradient of x, in a new tensor.
using ActivationBackward = at::Tensor(const at::Tensor& d_out, const at::Tensor& x, Activation function,
                                      bool gated, int64_t spare);

}  // namespace upcast::kernels
