// Matrix products. Every one accumulates in fp32.
#pragma once

#include <span>

#include "kernels/matrix.h"

namespace upcast::kernels {

// What the operands of products with frozen weights are rounded to, on every device alike.
enum class Compute {
  fp32,
  bf16,
  // Activations stay fp32 between operations. Each row is scaled by a power of two on its way into a product,
  // whose result is fp32, so no finite activation overflows. Gradient rows are only ever scaled up: keeping
  // them below 65504 is the loss scale's job, and one that is not gives a non-finite result.
  fp16,
  // e4m3fn operands: activations and gradients with one scale per token, weights with one scale per output
  // column of the product.
  fp8,
};

// The dtype of activations, and of their gradients, between operations. The residual stream is always fp32.
constexpr at::ScalarType activation_dtype(Compute compute) {
  return compute == Compute::bf16 || compute == Compute::fp8 ? at::kBFloat16 : at::kFloat;
}

enum class Direction {
  forward,   // x [tokens, in] -> x W^T [tokens, out]
  backward,  // x [tokens, out] -> x W [tokens, in]
};

// W is `parts` stacked along out, such as Q, K and V; they may differ in encoding. `x` has the activation
// dtype and unit stride along its last dimension. The result is contiguous and has the same dtype.
using FrozenProduct = at::Tensor(const at::Tensor& x, std::span<const Matrix> parts, Direction direction,
                                 Compute compute);

// out += x W^T with bf16 compute, for a contiguous `out`. The sum is rounded, not the product, so values of
// `out` far below the product's last place still count on average.
using AddFrozenProduct = void(const at::Tensor& out, const at::Tensor& x, std::span<const Matrix> parts);

// One FrozenProduct per expert. The rows of `x` are sorted by expert, counts[e] of them for expert e, whose
// parts are the e-th of counts.size() equal runs of `parts`. An expert without rows is not decoded.
using ExpertProduct = at::Tensor(const at::Tensor& x, std::span<const int64_t> counts,
                                 std::span<const Matrix> parts, Direction direction, Compute compute);

// out = alpha a b, or out += alpha a b: the products of trainable values, mostly with one side as thin as the
// LoRA rank. `a` [m, k] and `b` [k, n] are both fp32 or both bf16, and may be transposed or column-sliced
// views. `out` has their dtype or fp32, and unit stride along its last dimension.
using DenseProduct = void(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, float alpha,
                          bool accumulate);

}  // namespace upcast::kernels
