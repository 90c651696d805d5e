#include <ATen/ops/empty.h>

#include "kernels/cuda/norm_args.h"
#include "kernels/cuda/operations.h"
#include "kernels/spare.h"

namespace upcast::kernels::cuda {

NormResult norm_forward(const at::Tensor& x, const at::Tensor& branch, const NormWeights& weights,
                        RowFormat format) {
  const auto fp32 = x.options().dtype(at::kFloat);
  NormResult result{.sum = branch.defined() ? at::empty(x.sizes(), fp32) : x,
                    .out = empty_rows(x.size(0), x.size(1), format.spare, fp32.dtype(format.dtype)),
                    .stats = at::empty({x.size(0), 2}, fp32)};
  launch(NormForwardArgs{.x = activations(x),
                         .branch = activations(branch),
                         .gain = {array(weights.gain), weights.gain_offset},
                         .bias = array(weights.bias),
                         .sum = branch.defined() ? floats(result.sum) : nullptr,
                         .out = activation_rows(result.out),
                         .stats = floats(result.stats),
                         .tokens = x.size(0),
                         .width = x.size(1),
                         .centered = weights.centered,
                         .eps = weights.eps});
  return result;
}

NormGradient norm_backward(const at::Tensor& d_out, const at::Tensor& d_sum, const at::Tensor& sum,
                           const at::Tensor& stats, const NormWeights& weights, RowFormat format) {
  const at::Tensor gradient = at::empty(sum.sizes(), stats.options());
  const at::Tensor rounded =
      format.dtype == at::kFloat && format.spare == 0
          ? at::Tensor()
          : empty_rows(sum.size(0), sum.size(1), format.spare, stats.options().dtype(format.dtype));
  launch(NormBackwardArgs{.d_out = activation_rows(d_out),
                          .d_sum = floats(d_sum),
                          .sum = activations(sum),
                          .stats = floats(stats),
                          .gain = {array(weights.gain), weights.gain_offset},
                          .gradient = floats(gradient),
                          .rounded = activation_rows(rounded),
                          .tokens = sum.size(0),
                          .width = sum.size(1),
                          .centered = weights.centered});
  return {gradient, rounded.defined() ? rounded : gradient};
}

}  // namespace upcast::kernels::cuda
