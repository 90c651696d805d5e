// RMSNorm and LayerNorm over the last dimension, fused with the residual addition before them.
#pragma once

#include <ATen/core/Tensor.h>

namespace upcast::kernels {

struct NormWeights {
  at::Tensor gain;        // fp32 [width]
  at::Tensor bias;        // fp32 [width], or undefined
  bool centered = false;  // LayerNorm subtracts the mean; RMSNorm does not
  float eps = 0;
};

struct NormResult {
  at::Tensor sum;    // x + branch in fp32; x itself without a branch
  at::Tensor out;    // [tokens, width]
  at::Tensor stats;  // fp32 [tokens, 2]: the mean (0 unless centered) and 1 / sqrt(variance + eps)
};

// out = norm(x + branch) * gain + bias, in fp32, rounded once to `out_dtype`. `x` and `branch` (which may be
// undefined) are contiguous [tokens, width]. They and `out_dtype` are each fp32 or bf16.
using NormForward = NormResult(const at::Tensor& x, const at::Tensor& branch, const NormWeights& weights,
                               at::ScalarType out_dtype);

// The gradient of `sum` in fp32: what `d_out` (contiguous, fp32 or bf16) gives, plus `d_sum` (fp32, or
// undefined). No argument is overwritten.
using NormBackward = at::Tensor(const at::Tensor& d_out, const at::Tensor& d_sum, const at::Tensor& sum,
                                const at::Tensor& stats, const NormWeights& weights);

}  // namespace upcast::kernels
