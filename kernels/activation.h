// The feed-forward activations. Tensors are contiguous and share one dtype, fp32 or bf16; the maths is fp32.
#pragma once

#include <ATen/core/Tensor.h>

namespace upcast::kernels {

enum class Activation { silu, gelu, gelu_tanh, relu };

// Gated: x is [tokens, 2 * width], the gate first, and the result is f(gate) * up. Otherwise f(x).
using ActivationForward = at::Tensor(const at::Tensor& x, Activation function, bool gated);

// The gradient of x, in a new tensor.
using ActivationBackward = at::Tensor(const at::Tensor& d_out, const at::Tensor& x, Activation function,
                                      bool gated);

}  // namespace upcast::kernels
