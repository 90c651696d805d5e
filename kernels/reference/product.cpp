// GEMMs in fp32, on operands that are first rounded to the compute type.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include "kernels/reference/reference.h"

namespace upcast::kernels::reference {
namespace {

// The GEMM's weight operand, rounded to `compute` and held as fp32 [n, k].
at::Tensor rounded_weights(std::span<const Matrix> parts, Direction direction, Compute compute) {
  std::vector<at::Tensor> decoded;
  for (const Matrix& part : parts) decoded.push_back(part.transposed ? decode(part).t() : decode(part));
  at::Tensor weights = decoded.size() == 1 ? decoded.front() : at::cat(decoded);
  if (direction == Direction::backward) weights = weights.t();
  if (compute == Compute::fp32) return weights;
  if (compute == Compute::fp8) return round_rows(weights, RowScaling::fp8);
  return weights.to(compute == Compute::bf16 ? at::kBFloat16 : at::kHalf).to(at::kFloat);
}

}  // namespace

at::Tensor row_scales(const at::Tensor& largest, RowScaling scaling) {
  const RowScaleRule rule = row_scale_rule(scaling);
  const at::Tensor bits = (largest.view(at::kInt) & 0x7FFFFFFF).to(at::kLong);
  const at::Tensor exponent = rule.offset - (bits + rule.carry).bitwise_right_shift(23);
  return exponent.clamp(rule.lowest, RowScaleRule::kHighest)
      .bitwise_left_shift(23)
      .to(at::kInt)
      .view(at::kFloat);
}

at::Tensor round_rows(const at::Tensor& values, RowScaling scaling) {
  const at::Tensor scales = row_scales(values.abs().amax(1, true), scaling);
  const at::Tensor scaled = values * scales;
  if (scaling != RowScaling::fp8) return scaled.to(at::kHalf).to(at::kFloat) / scales;
  // Some versions of LibTorch saturate an infinity; adding 0 * scaled makes it a NaN in all of them.
  return (scaled.to(at::kFloat8_e4m3fn).to(at::kFloat) + scaled * 0) / scales;
}

at::Tensor round_fp8_blocks(const at::Tensor& values) {
  const int64_t width = values.size(1);
  const at::Tensor padded = at::constant_pad_nd(values, {0, (kFp8Block - width % kFp8Block) % kFp8Block});
  return round_rows(padded.reshape({-1, kFp8Block}), RowScaling::fp8)
      .view(padded.sizes())
      .narrow(1, 0, width);
}

at::Tensor frozen_product(Context& context, const at::Tensor& x, std::span<const Matrix> parts,
                          Direction direction, Compute compute, std::span<const ExtraDepth> extras) {
  if (x.size(0) == 0) return at::empty({0, product_width(parts, direction)}, x.options());
  const bool blocks =
      compute == Compute::fp8 && is_in_fp8_blocks(parts) && context.takes(Shortcut::fp8_blocks);
  at::Tensor rows = x.to(at::kFloat);
  if (compute == Compute::fp16) rows = round_rows(rows, fp16_scaling(direction));
  if (compute == Compute::fp8) rows = blocks ? round_fp8_blocks(rows) : round_rows(rows, RowScaling::fp8);
  const at::Tensor sums = rows.mm(rounded_weights(parts, direction, blocks ? Compute::fp32 : compute).t());
  for (const ExtraDepth& extra : extras) {
    extra.within(sums).add_(extra.a.to(at::kFloat).mm(extra.b.to(at::kFloat)));
  }
  return sums.to(x.scalar_type());
}

void dense_product(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, float alpha,
                   bool accumulate) {
  const at::Tensor product = a.to(at::kFloat).mm(b.to(at::kFloat)).mul_(alpha);
  out.copy_(accumulate ? product.add_(out) : product);
}

}  // namespace upcast::kernels::reference
