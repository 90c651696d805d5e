// Matrix products (GEMMs), with frozen or trainable operands. Every one accumulates in fp32.
#pragma once

#include <algorithm>
#include <span>

#include "kernels/context.h"
#include "kernels/matrix.h"

namespace upcast::kernels {

// The precision that GEMMs with frozen weights round their operands to, on every device alike.
enum class Compute {
  fp32,
  bf16,
  // Activations stay fp32 between operations. Each row is scaled by a power of two on its way into a product,
  // whose result is fp32, so no finite activation overflows. Gradient rows are only ever scaled up: keeping
  // them below 65504 is the loss scale's job, and one that is not gives a non-finite result.
  fp16,
  // e4m3fn operands: activations and gradients with one scale per token, weights with one scale per output
  // column of the product. Weights that are stored in fp8 blocks keep their codes and scales instead, if the
  // context takes Shortcut::fp8_blocks, and each token then has a scale for every kFp8Block values.
  fp8,
};

// The dtype of activations, and of their gradients, between operations. The residual is always fp32.
constexpr at::ScalarType activation_dtype(Compute compute) {
  return compute == Compute::bf16 || compute == Compute::fp8 ? at::kBFloat16 : at::kFloat;
}

// What a GPU's 16-bit and 32-bit GEMMs read. A weight that is stored in another form is widened to it first.
constexpr at::ScalarType operand_dtype(Compute compute) {
  return compute == Compute::fp16 ? at::kHalf : activation_dtype(compute);
}

enum class Direction {
  forward,   // x [tokens, in] -> x W^T [tokens, out]
  backward,  // x [tokens, out] -> x W [tokens, in]
};

// The width of a FrozenProduct's result.
inline int64_t product_width(std::span<const Matrix> parts, Direction direction) {
  if (direction == Direction::backward) return parts.front().in_features();
  int64_t width = 0;
  for (const Matrix& part : parts) width += part.out_features();
  return width;
}

inline constexpr int64_t kFp8Block = 128;

// Whether `parts` stack into one e4m3fn matrix with a scale for each kFp8Block x kFp8Block values.
inline bool is_in_fp8_blocks(std::span<const Matrix> parts) {
  return std::ranges::all_of(parts, [&](const Matrix& part) {
    return part.encoding == Encoding::scaled && part.data.scalar_type() == at::kFloat8_e4m3fn &&
           part.block_rows == kFp8Block && part.block_cols == kFp8Block && !part.transposed &&
           (part.rows % kFp8Block == 0 || &part == &parts.back());
  });
}

// A low-rank term, such as LoRA's, that extends a GEMM's depth (its K dimension): a b is added to the
// result's columns from `column` on. Both have the activation dtype, and are not rounded further. In a
// forward product it covers whole parts, and in a backward one every column.
struct ExtraDepth {
  at::Tensor a;  // [tokens, depth], or fewer rows, for the tokens from `row` on
  at::Tensor b;  // [depth, columns]; may be a transposed view
  int64_t column = 0;
  int64_t row = 0;

  // Its part of the result.
  at::Tensor within(const at::Tensor& out) const {
    return out.narrow(0, row, a.size(0)).narrow(1, column, b.size(-1));
  }
};

// The GEMM with frozen weights. W is `parts` stacked along out, such as Q, K and V; they may differ in
// encoding. `x` has the activation dtype and unit stride along its last dimension. The result is contiguous
// and has the same dtype. The extras join the fp32 accumulator before it is rounded, so terms far below the
// result's last place still count on average. With fp8 compute, a GPU adds them afterwards.
using FrozenProduct = at::Tensor(Context& context, const at::Tensor& x, std::span<const Matrix> parts,
                                 Direction direction, Compute compute, std::span<const ExtraDepth> extras);

// The plain GEMM, out = alpha a b or out += alpha a b, for trainable values. One dimension is usually the
// LoRA rank. `a` [m, k] and `b` [k, n] are both fp32 or both bf16, and may be transposed or column-sliced
// views. `out` has their dtype or fp32, and unit stride along its last dimension.
using DenseProduct = void(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, float alpha,
                          bool accumulate);

}  // namespace upcast::kernels
