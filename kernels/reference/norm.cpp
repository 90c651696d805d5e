#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include "kernels/reference/reference.h"

namespace upcast::kernels::reference {

at::Tensor inverse_rms(const at::Tensor& x, float eps) {
  return (x.square().mean(-1, true) + eps).rsqrt();
}

at::Tensor rms_backward(const at::Tensor& d_normed, const at::Tensor& normed, const at::Tensor& inverse) {
  return (d_normed - normed * (d_normed * normed).mean(-1, true)) * inverse;
}

NormWeights in_fp32(const NormWeights& weights, const at::Tensor& x) {
  at::Tensor gain = weights.gain.defined() ? weights.gain.to(at::kFloat)
                                           : at::ones({x.size(-1)}, x.options().dtype(at::kFloat));
  if (weights.gain_offset != 0) gain = gain + weights.gain_offset;
  return {gain, weights.bias.defined() ? weights.bias.to(at::kFloat) : at::Tensor(), weights.centered,
          weights.eps};
}

NormResult norm_forward(const at::Tensor& x, const at::Tensor& branch, const NormWeights& given,
                        RowFormat format) {
  const NormWeights weights = in_fp32(given, x);
  const at::Tensor sum = branch.defined() ? x.to(at::kFloat) + branch : x;
  const at::Tensor values = sum.to(at::kFloat);
  const at::Tensor mean =
      weights.centered ? values.mean(1, true) : at::zeros({x.size(0), 1}, values.options());
  const at::Tensor centered = values - mean;
  const at::Tensor inverse = inverse_rms(centered, weights.eps);
  const at::Tensor out = centered * inverse * weights.gain;
  if (weights.bias.defined()) out.add_(weights.bias);
  return {.sum = sum, .out = out.to(format.dtype), .stats = at::cat({mean, inverse}, 1)};
}

NormGradient norm_backward(const at::Tensor& d_out, const at::Tensor& d_sum, const at::Tensor& sum,
                           const at::Tensor& stats, const NormWeights& weights, RowFormat rounded) {
  const at::Tensor inverse = stats.narrow(1, 1, 1);
  const at::Tensor normed = (sum - stats.narrow(1, 0, 1)) * inverse;
  const at::Tensor d_normed = d_out.contiguous() * in_fp32(weights, sum).gain;
  at::Tensor gradient = rms_backward(d_normed, normed, inverse);
  if (weights.centered) gradient.sub_(d_normed.mean(1, true) * inverse);
  if (d_sum.defined()) gradient.add_(d_sum);
  return {gradient, gradient.to(rounded.dtype)};
}

}  // namespace upcast::kernels::reference
