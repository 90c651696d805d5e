// Dequantising a stored matrix, and the merge's rounding.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>

#include "kernels/codebooks.h"
#include "kernels/reference/reference.h"

namespace upcast::kernels::reference {
namespace {

// repeat_interleave(times) along `dim`, cut off at `length`.
at::Tensor stretch(const at::Tensor& values, int64_t dim, int64_t times, int64_t length) {
  return values.index_select(dim, at::arange(length, values.options().dtype(at::kLong)).div(times, "floor"));
}

at::Tensor nf4_absmax(const Matrix& matrix) {
  if (!matrix.nested.defined()) return matrix.scales;
  return look_up(dynamic_codebook(true), matrix.scales) *
             stretch(matrix.nested, 0, kNestedBlock, matrix.scales.numel()) +
         matrix.nested.narrow(0, -1, 1);
}

at::Tensor decode_nf4(const Matrix& matrix) {
  const int64_t count = matrix.rows * matrix.cols;
  const at::Tensor codes = at::stack({matrix.data.bitwise_right_shift(4), matrix.data & 15}, 1).flatten();
  const at::Tensor absmax = nf4_absmax(matrix).unsqueeze(1).expand({-1, matrix.block_cols}).flatten();
  return (look_up(nf4_codebook(), codes.narrow(0, 0, count)) * absmax.narrow(0, 0, count))
      .view({matrix.rows, matrix.cols});
}

at::Tensor decode_grouped(const Matrix& matrix) {
  const at::Tensor codes = at::stack({matrix.data & 15, matrix.data.bitwise_right_shift(4)}, 2).flatten(1);
  return look_up(matrix.encoding == Encoding::int4 ? kInt4Codebook : kE2m1Codebook, codes) *
         stretch(group_scales(matrix), 1, matrix.block_cols, matrix.cols);
}

// round_stochastically() on a tensor.
at::Tensor round_at_random(const at::Tensor& values, const FloatFormat& format, uint64_t key) {
  const auto longs = values.options().dtype(at::kLong);
  const at::Tensor units =
      random_unit(at::full({1}, static_cast<int64_t>(key), longs), at::arange(values.numel(), longs));
  const at::Tensor power = (values.view(at::kInt) & 0x7F800000).view(at::kFloat);
  const at::Tensor spacing = power.clamp_min(format.smallest_normal) * format.epsilon;
  const at::Tensor steps = values.abs() / spacing;
  const at::Tensor whole = steps.floor();
  return ((whole + (units.view_as(values) < steps - whole)) * spacing).copysign(values);
}

}  // namespace

at::Tensor codebook_on(std::span<const float> codebook, at::Device device) {
  return at::from_blob(const_cast<float*>(codebook.data()), {std::ssize(codebook)}, at::kFloat)
      .to(device, at::kFloat, /*non_blocking=*/true);
}

at::Tensor look_up(std::span<const float> codebook, const at::Tensor& codes) {
  return codebook_on(codebook, codes.device()).index_select(0, codes.flatten().to(at::kInt)).view_as(codes);
}

at::Tensor group_scales(const Matrix& matrix) {
  const at::Tensor scales = matrix.scales.to(at::kFloat);
  return matrix.nested.defined() ? scales * matrix.nested[0] / matrix.nested[1] : scales;
}

at::Tensor decode(const Matrix& matrix) {
  if (is_grouped(matrix.encoding)) return decode_grouped(matrix);
  if (matrix.encoding == Encoding::nf4) return decode_nf4(matrix);
  at::Tensor values = matrix.data.to(at::kFloat);
  if (matrix.encoding == Encoding::plain) return values;
  const at::Tensor per_row = stretch(matrix.scales, 0, matrix.block_rows, matrix.rows);
  return values * stretch(per_row, 1, matrix.block_cols, matrix.cols);
}

void widen(const Matrix& matrix, const at::Tensor& out) {
  out.copy_(decode(matrix));
}

at::Tensor widen_add_round(const Matrix& base, const at::Tensor& delta, const Rounding& rounding) {
  const FloatFormat format = float_format(rounding.dtype);
  at::Tensor values =
      (delta.defined() ? decode(base) + delta : decode(base)).clamp(-format.largest, format.largest);
  if (rounding.stochastic_key && rounding.dtype != at::kFloat) {
    values = round_at_random(values.contiguous(), format, *rounding.stochastic_key);
  }
  return values.to(rounding.dtype).contiguous();
}

}  // namespace upcast::kernels::reference
