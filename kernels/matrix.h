// A frozen weight matrix in its storage format, and dequantising it ("widening"), for compute or for a merge.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "kernels/scalar_rules.h"

namespace upcast::kernels {

enum class Encoding {
  plain,   // value = data: fp32, bf16, fp16, e4m3fn or e5m2
  scaled,  // value[i, j] = data[i, j] * scales[i / block_rows, j / block_cols]: e4m3fn or e5m2
  nf4,     // value[n] = nf4_codebook[code n] * absmax[n / block_cols], over the flattened matrix
  // The rest are "grouped": value[i, j] = code[i, j] * scales[i, j / block_cols], with 4-bit codes.
  mxfp4,  // E2M1 codes; e8m0 scales
  nvfp4,  // E2M1 codes; e4m3fn scales, each times nested[0] and then divided by nested[1]
  int4,   // a code is its nibble less 8; fp32, bf16 or fp16 scales
};

constexpr bool is_grouped(Encoding encoding) {
  return encoding == Encoding::mxfp4 || encoding == Encoding::nvfp4 || encoding == Encoding::int4;
}

// Owns nothing: a Matrix usually points into an all-gather buffer, and is valid only while its stage's unit
// is gathered. Every tensor is contiguous, but for `spare`.
struct Matrix {
  Encoding encoding = Encoding::plain;
  int64_t rows = 0;  // as stored
  int64_t cols = 0;
  bool transposed = false;  // stored [in, out], as GPT-2 does, instead of [out, in]

  // plain, scaled: [rows, cols]. nf4: uint8 [ceil(rows * cols / 2)], the earlier code in the high nibble.
  // Grouped: uint8 [rows, cols / 2], the earlier code in the low nibble. block_rows is 1, and block_cols is a
  // multiple of 8 that divides `cols`.
  at::Tensor data;
  // scaled: fp32 [ceil(rows / block_rows), ceil(cols / block_cols)]. nf4: one absmax per block, fp32, or with
  // double quantisation uint8: absmax[b] = dynamic_codebook[scales[b]] * nested[b / 256] + nested[last].
  at::Tensor scales;
  at::Tensor nested;  // fp32. nf4: [ceil(blocks / 256) + 1], with double quantisation. nvfp4: [2]
  int64_t block_rows = 0;
  int64_t block_cols = 0;
  // plain only: room for LoRA factors (spare.h). Each row of `data` is followed by this many spare columns.
  // The parts of a fused projection lie back to back, and this many spare rows follow the last. Operations
  // may overwrite both.
  int64_t spare = 0;

  int64_t out_features() const { return transposed ? cols : rows; }
  int64_t in_features() const { return transposed ? rows : cols; }

  static Matrix dense(const at::Tensor& values, bool transposed = false) {
    return {.rows = values.size(0), .cols = values.size(1), .transposed = transposed, .data = values};
  }
};

// Dequantises in fp32 and rounds once into `out`: contiguous [rows, cols], fp32, bf16 or fp16.
using Widen = void(const Matrix& matrix, const at::Tensor& out);

// The range and spacing of a dtype that Rounding may name.
constexpr FloatFormat float_format(at::ScalarType dtype) {
  switch (dtype) {
    case at::kBFloat16:
      return {0x1.FEp127F, 0x1p-126F, 0x1p-7F};
    case at::kHalf:
      return {65504.0F, 0x1p-14F, 0x1p-10F};
    case at::kFloat8_e4m3fn:
      return {448.0F, 0x1p-6F, 0x1p-3F};
    case at::kFloat8_e5m2:
      return {57344.0F, 0x1p-14F, 0x1p-2F};
    default:
      return {0x1.FFFFFEp127F, 0x1p-126F, 0x1p-23F};
  }
}

struct Rounding {
  at::ScalarType dtype = at::kFloat;  // fp32, bf16, fp16, e4m3fn or e5m2
  // Unset: round to nearest, ties to even. Set: stochastic rounding, which is unbiased, decided by
  // random_bits(*stochastic_key, flat index).
  std::optional<uint64_t> stochastic_key;
};

// The merge: decodes `base`, adds `delta` (fp32 [rows, cols], or undefined) in fp32, clamps to the finite
// range of the dtype and rounds once. A NaN stays a NaN. Returns [rows, cols].
using WidenAddRound = at::Tensor(const Matrix& base, const at::Tensor& delta, const Rounding& rounding);

}  // namespace upcast::kernels
