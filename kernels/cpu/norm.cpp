#include "kernels/cpu/cpu.h"
#include "kernels/cpu/work.h"
#include "kernels/reference/reference.h"

namespace upcast::kernels::cpu {
namespace {

NormRow norm_row(const NormWeights& weights) {
  return {weights.gain.numel(), floats_of(weights.gain), floats_of(weights.bias), weights.centered,
          weights.eps};
}

}  // namespace

NormResult norm_forward(const at::Tensor& x, const at::Tensor& branch, const NormWeights& given,
                        RowFormat format) {
  const NormWeights weights = reference::in_fp32(given, x);
  NormResult result{.sum = branch.defined() ? allocate(x.sizes(), at::kFloat) : x,
                    .out = allocate(x.sizes(), format.dtype),
                    .stats = allocate({x.size(0), 2}, at::kFloat)};
  const NormRow norm = norm_row(weights);
  const Rows in = rows_of(x);
  const Rows added = rows_of(branch);
  const Rows sum = rows_of(result.sum);
  const Rows out = rows_of(result.out);
  float* const stats = floats_of(result.stats);
  for_each_token(x, [&](int64_t t) {
    simd().norm_forward(norm, in.at(t), added.at(t), sum.at(t), out.at(t), stats + 2 * t);
  });
  return result;
}

NormGradient norm_backward(const at::Tensor& d_out, const at::Tensor& d_sum, const at::Tensor& sum,
                           const at::Tensor& stats, const NormWeights& given, RowFormat rounded) {
  const NormWeights weights = reference::in_fp32(given, sum);
  at::Tensor gradient = allocate(sum.sizes(), at::kFloat);
  const NormRow norm = norm_row(weights);
  const Rows through_norm = rows_of(d_out);
  const Rows around_norm = rows_of(d_sum);
  const Rows values = rows_of(sum);
  const Rows result = rows_of(gradient);
  const float* const saved = floats_of(stats);
  for_each_token(sum, [&](int64_t t) {
    simd().norm_backward(norm, through_norm.at(t), around_norm.at(t), values.at(t), saved + 2 * t,
                         result.at(t));
  });
  return {gradient, gradient.to(rounded.dtype)};
}

}  // namespace upcast::kernels::cpu
