// Mixture-of-experts routing from LibTorch's operators.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "kernels/kernels.h"

namespace upcast::kernels {
namespace {

// Unpermutes rows in expert order into fp32 [tokens, chosen, width].
at::Tensor by_token(const at::Tensor& rows, const Routing& routing) {
  return rows.index_select(0, routing.places.flatten()).to(at::kFloat).unflatten(0, routing.places.sizes());
}

// Permutes `slots`, [tokens, chosen, width], into rows in expert order.
at::Tensor sorted(const at::Tensor& slots, const Routing& routing) {
  const at::Tensor rows = slots.flatten(0, 1);
  return at::empty(rows.sizes(), rows.options()).index_copy_(0, routing.places.flatten().to(at::kLong), rows);
}

// What the top-k is taken of.
at::Tensor merits(const at::Tensor& scores, const RoutingSpec& spec) {
  at::Tensor biased = spec.bias.defined() ? scores + spec.bias : scores;
  if (spec.kept_groups == spec.groups) return biased;
  const at::Tensor by_group = biased.unflatten(1, {spec.groups, scores.size(1) / spec.groups});
  const at::Tensor of_groups = std::get<0>(by_group.topk(2, 2)).sum(2);
  const at::Tensor dropped = at::ones_like(of_groups, at::kBool)
                                 .scatter_(1, std::get<1>(of_groups.topk(spec.kept_groups, 1)), false);
  return by_group.masked_fill(dropped.unsqueeze(2), -INFINITY).flatten(1);
}

at::Tensor scaled(const at::Tensor& of_slots, const at::Tensor& choices, const RoutingSpec& spec) {
  at::Tensor values = spec.scale == 1 ? of_slots : of_slots * spec.scale;
  if (!spec.scales.defined()) return values;
  return values * spec.scales.index_select(0, choices.flatten()).view_as(choices);
}

}  // namespace

Routing Kernels::route(const at::Tensor& logits, const RoutingSpec& spec, const at::Tensor& load) const {
  if (fused.route) return fused.route(logits, spec, load);
  const at::Tensor scores = spec.sigmoid ? logits.sigmoid() : logits.softmax(1);
  const at::Tensor choices = std::get<1>(merits(scores, spec).topk(spec.chosen, 1));
  const at::Tensor chosen = scores.gather(1, choices);

  const at::Tensor order = choices.flatten().argsort(/*stable=*/true, 0);
  const at::Tensor places =
      at::empty_like(order).scatter_(0, order, at::arange(order.numel(), order.options()));
  const at::Tensor counts =
      at::zeros({logits.size(1)}, order.options()).scatter_add_(0, choices.flatten(), at::ones_like(order));
  if (load.defined()) load.add_(counts);
  return {.scores = scores,
          .choices = choices.to(at::kInt),
          .weights = scaled(spec.renormalise ? chosen / (chosen.sum(1, true) + kLeastRoutingSum) : chosen,
                            choices, spec),
          .places = places.view_as(choices).to(at::kInt),
          .ends = counts.cumsum(0).to(at::kInt)};
}

at::Tensor Kernels::dispatch(const at::Tensor& x, const Routing& routing, int64_t spare) const {
  if (fused.dispatch) return fused.dispatch(x, routing, spare);
  return sorted(x.unsqueeze(1).expand({-1, routing.places.size(1), -1}), routing);
}

at::Tensor Kernels::combine(const at::Tensor& rows, const Routing& routing, bool weighted,
                            const at::Tensor& addend) const {
  if (fused.combine) return fused.combine(rows, routing, weighted, addend);
  const at::Tensor slots = by_token(rows, routing);
  const at::Tensor sum = weighted ? routing.weights.unsqueeze(1).bmm(slots).squeeze(1) : slots.sum(1);
  return (addend.defined() ? sum.add_(addend) : sum).to(rows.scalar_type());
}

RoutingGradients Kernels::combine_backward(const at::Tensor& d_out, const at::Tensor& rows,
                                           const Routing& routing, const RoutingSpec& spec,
                                           int64_t spare) const {
  if (fused.combine_backward) return fused.combine_backward(d_out, rows, routing, spec, spare);
  const at::Tensor& scores = routing.scores;
  const at::Tensor choices = routing.choices.to(at::kLong);
  const at::Tensor d_weights = by_token(rows, routing).bmm(d_out.to(at::kFloat).unsqueeze(2)).squeeze(2);
  at::Tensor d_chosen = scaled(d_weights, choices, spec);
  if (spec.renormalise) {
    d_chosen = (d_chosen - (d_weights * routing.weights).sum(1, true)) /
               (scores.gather(1, choices).sum(1, true) + kLeastRoutingSum);
  }
  const at::Tensor d_scores = at::zeros_like(scores).scatter_(1, choices, d_chosen);
  return {
      .rows = sorted((d_out.unsqueeze(1) * routing.weights.unsqueeze(2)).to(d_out.scalar_type()), routing),
      .logits =
          scores * (spec.sigmoid ? d_scores * (1 - scores) : d_scores - (d_scores * scores).sum(1, true)),
      .weights = d_weights};
}

}  // namespace upcast::kernels
