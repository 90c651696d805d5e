// RMSNorm and LayerNorm over the last dimension, fused with the residual addition before them.
#pragma once

#include <ATen/core/Tensor.h>

namespace upcast::kernels {

struct NormWeights {
  at::Tensor gain;        // [width] in fp32, bf16 or fp16. Undefined: ones
  at::Tensor bias;        // likewise. Undefined: none
  bool centered = false;  // LayerNorm subtracts the mean; RMSNorm does not
  float eps = 0;
  float gain_offset = 0;  // added to the gain, in fp32
};

// The dtype and padding of a result that feeds a GEMM.
struct RowFormat {
  at::ScalarType dtype = at::kFloat;  // fp32 or bf16
  int64_t spare = 0;                  // as in AttentionSpec
};

struct NormResult {
  at::Tensor sum;    // x + branch in fp32; x itself without a branch
  at::Tensor out;    // [tokens, width]
  at::Tensor stats;  // fp32 [tokens, 2]: the mean (0 unless centered) and 1 / sqrt(variance + eps)
};

// out = norm(x + branch) * gain + bias, in fp32, rounded once. `x` and `branch` (which may be undefined) are
// contiguous [tokens, width], each fp32 or bf16.
using NormForward = NormResult(const at::Tensor& x, const at::Tensor& branch, const NormWeights& weights,
                               RowFormat out);

struct NormGradient {
  at::Tensor sum;      // fp32
  at::Tensor rounded;  // the same in the format that was asked for. It may be `sum` itself
};

// The gradient of `sum`: what `d_out` (fp32 or bf16, with any stride between tokens) gives, plus `d_sum`
// (fp32, or undefined). No argument is overwritten.
using NormBackward = NormGradient(const at::Tensor& d_out, const at::Tensor& d_sum, const at::Tensor& sum,
                                  const at::Tensor& stats, const NormWeights& weights, RowFormat rounded);

}  // namespace upcast::kernels
