#include "src/model/layers/norm.h"

#include <ATen/TensorOperators.h>
#include <fmt/format.h>

namespace upcast {

namespace {

struct NormRecord {
  at::Tensor sum;    // x + branch
  at::Tensor stats;  // fp32 [tokens, 2]: the mean, and the inverse of the standard deviation
};

}  // namespace

Norm::Norm(Builder& builder, NormSpec spec, int64_t width) : spec_(std::move(spec)), width_(width) {
  builder.facts.describe_distinct("norm", fmt::format("{:.3e} {}", spec_.eps, spec_.gain_offset));
  if (!spec_.affine) return;
  gain_ =
      builder.weight(spec_.module, {.name = spec_.module + ".weight", .shape = {width}}, /*decays=*/false);
  if (spec_.centered) bias_ = builder.bias(spec_.module, width);
}

std::optional<Norm> Norm::if_any(Builder& builder, const std::optional<NormSpec>& spec, int64_t width) {
  if (!spec) return std::nullopt;
  return Norm(builder, *spec, width);
}

kernels::NormWeights Norm::weights(const StagePass& pass) const {
  return {pass.vector(gain_), pass.vector(bias_), spec_.centered, spec_.eps, spec_.gain_offset};
}

kernels::NormResult Norm::forward(const StagePass& pass, const at::Tensor& x, const at::Tensor& branch,
                                  kernels::RowFormat out) const {
  pass.probe_weight(spec_.module, gain_);
  pass.probe_weight(spec_.module, bias_);
  kernels::NormResult result = pass.kernels->norm_forward(x, branch, weights(pass), out);
  // A variance that overflows gives an output of zeros, which looks healthy.
  if (pass.probe)
    pass.probe_forward(spec_.module, "norm's standard deviation", result.stats.select(1, 1).reciprocal());
  pass.probe_forward(spec_.module, "norm", result.out);
  pass.save(NormRecord{result.sum, result.stats});
  return result;
}

kernels::NormGradient Norm::backward(const StagePass& pass, const at::Tensor& d_out, const at::Tensor& d_sum,
                                     kernels::RowFormat rounded) const {
  const auto [sum, stats] = pass.restore<NormRecord>();
  if (const Parameter* gain = pass.trained(gain_))
    gain->gradient.add_((sum - stats.narrow(1, 0, 1)).mul_(stats.narrow(1, 1, 1)).mul_(d_out).sum(0));
  if (const Parameter* bias = pass.trained(bias_)) bias->gradient.add_(d_out.sum(0, false, at::kFloat));
  kernels::NormGradient gradient =
      pass.kernels->norm_backward(d_out, d_sum, sum, stats, weights(pass), rounded);
  pass.probe_backward(spec_.module, "norm", gradient.sum);
  return gradient;
}

}  // namespace upcast
