#include "src/model/layers/router.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>
#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "src/model/layers/frame.h"

namespace upcast {
namespace {

// Balance is the entropy of the load, from 0 (one expert has it all) to 1 (even).
Metrics load_metrics(std::span<const double> load) {
  const double slots = std::accumulate(load.begin(), load.end(), 0.0);
  const auto experts = static_cast<double>(load.size());
  double entropy = 0;
  double used = 0;
  for (const double tokens : load) {
    if (tokens == 0) continue;
    entropy -= tokens / slots * std::log(tokens / slots);
    ++used;
  }
  return {{"expert_balance", load.size() == 1 ? 1 : entropy / std::log(experts)},
          {"experts_used", used / experts}};
}

StagePass in_fp32(const StagePass& pass) {
  return pass.with_compute(kernels::Compute::fp32);
}

}  // namespace

Router::Router(Builder& builder, const ExpertsSpec& layer)
    : spec_(layer.router),
      layer_(layer.module + "."),
      experts_(layer.count),
      linear_(Linear::unquantised(builder, layer_ + spec_.module,
                                  {layer.in_files(builder.layout.source(), spec_.module + ".weight"),
                                   {experts_, builder.spec.hidden}},
                                  spec_.bias, spec_.is_linear)),
      load_(builder.facts.add_counters(experts_, load_metrics)) {
  if (!spec_.input_gain.empty()) {
    gain_.emplace(layer_ + spec_.input_gain,
                  builder.parameter(layer_ + spec_.input_gain, {builder.spec.hidden}),
                  static_cast<float>(1 / std::sqrt(builder.spec.hidden)));
  }
  if (!spec_.expert_scales.empty())
    expert_scales_ = builder.parameter(layer_ + spec_.expert_scales, {experts_});
  builder.facts.describe("routing", fmt::format("{} {} {}", experts_, spec_.chosen, spec_.renormalise));
  if (spec_.groups > 1 || spec_.scale != 1)
    builder.facts.describe("routing",
                           fmt::format("{} {} {:.3e}", spec_.groups, spec_.kept_groups, spec_.scale));
}

void Router::add_choice_bias(Builder& builder, const ExpertsSpec& layer) {
  if (spec_.choice_bias.empty()) return;
  choice_bias_ = builder.buffer(layer_ + spec_.choice_bias,
                                {layer.in_files(builder.layout.source(), spec_.choice_bias), {experts_}});
}

at::Tensor Router::input(const StagePass& pass, const at::Tensor& x) const {
  return gain_ ? gain_->forward(pass, x.to(at::kFloat)) : own_fp32_rows(x);
}

kernels::Routing Router::forward(const StagePass& pass, const at::Tensor& x) const {
  pass.probe_weight(layer_ + spec_.expert_scales, expert_scales_);
  return pass.kernels->route(
      linear_.forward(in_fp32(pass), input(pass, x)), routing_spec(pass),
      pass.counters.defined() ? pass.counters.narrow(0, load_, experts_) : at::Tensor());
}

at::Tensor Router::backward(const StagePass& pass, const at::Tensor& x, const kernels::Routing& routing,
                            const kernels::RoutingGradients& gradients) const {
  if (const Parameter* scales = pass.trained(expert_scales_)) {
    const at::Tensor choices = routing.choices.to(at::kLong);
    at::Tensor unscaled = routing.scores.gather(1, choices);
    if (spec_.renormalise) unscaled = unscaled / unscaled.sum(1, /*keepdim=*/true);
    scales->gradient.add_(
        at::zeros_like(routing.scores).scatter_(1, choices, unscaled * gradients.weights).sum(0),
        spec_.scale);
  }
  const at::Tensor d_input = linear_.backward(
      in_fp32(pass), linear_.needs_input(pass) ? input(pass.untaped(), x) : at::Tensor(), gradients.logits);
  return gain_ ? gain_->backward(pass, x, d_input) : d_input;
}

// kernels::Routing has a score for each expert, and three numbers for each choice.
Footprint Router::footprint(const StagePass& pass) const {
  return Footprint{.kept = kFloatBytes * (experts_ + 3 * spec_.chosen)} +
         linear_.footprint(in_fp32(pass), /*has_spare=*/false);
}

kernels::RoutingSpec Router::routing_spec(const StagePass& pass) const {
  return {.chosen = spec_.chosen,
          .sigmoid = spec_.sigmoid,
          .renormalise = spec_.renormalise,
          .bias = pass.vector(choice_bias_),
          .groups = spec_.groups,
          .kept_groups = spec_.kept_groups,
          .scale = spec_.scale,
          .scales = pass.vector(expert_scales_)};
}

}  // namespace upcast
