// The operations of kernels/routing.h, each a kernel or two of ours.
#include <ATen/ops/empty.h>

#include "kernels/cuda/operations.h"
#include "kernels/cuda/routing_args.h"
#include "kernels/spare.h"

namespace upcast::kernels::cuda {
namespace {

int32_t* integers(const at::Tensor& tensor) {
  return static_cast<int32_t*>(address(tensor, at::kInt));
}

Slots slots_of(const Routing& routing, const RoutingSpec& spec = {}) {
  return {.scores = floats(routing.scores),
          .choices = integers(routing.choices),
          .weights = floats(routing.weights),
          .places = integers(routing.places),
          .tokens = routing.places.size(0),
          .experts = routing.scores.defined() ? static_cast<int>(routing.scores.size(1)) : 0,
          .chosen = static_cast<int>(routing.places.size(1)),
          .sigmoid = spec.sigmoid,
          .renormalise = spec.renormalise,
          .scale = spec.scale,
          .scales = array(spec.scales)};
}

}  // namespace

Routing route(const at::Tensor& logits, const RoutingSpec& spec, const at::Tensor& load) {
  TORCH_CHECK(spec.groups <= kMostRoutingGroups &&
                  spec.chosen <= logits.size(1) / spec.groups * spec.kept_groups &&
                  logits.size(0) * spec.chosen <= INT32_MAX,
              "Cannot choose ", spec.chosen, " experts from logits ", logits.sizes(), ".");
  const auto per_slot = [&](at::ScalarType dtype) {
    return at::empty({logits.size(0), spec.chosen}, logits.options().dtype(dtype));
  };
  Routing routing{.scores = at::empty(logits.sizes(), logits.options()),
                  .choices = per_slot(at::kInt),
                  .weights = per_slot(at::kFloat),
                  .places = per_slot(at::kInt),
                  .ends = at::empty({logits.size(1)}, logits.options().dtype(at::kInt))};
  const Slots slots = slots_of(routing, spec);
  launch(ChooseArgs{.slots = slots,
                    .logits = floats(logits),
                    .bias = array(spec.bias),
                    .groups = static_cast<int>(spec.groups),
                    .kept_groups = static_cast<int>(spec.kept_groups)});
  launch(SortSlotsArgs{.slots = slots, .ends = integers(routing.ends), .load = floats(load)});
  return routing;
}

at::Tensor dispatch(const at::Tensor& x, const Routing& routing, int64_t spare) {
  at::Tensor out = empty_rows(routing.places.numel(), x.size(1), spare, x.options());
  launch(DispatchArgs{
      .slots = slots_of(routing), .x = activation_rows(x), .out = activation_rows(out), .width = x.size(1)});
  return out;
}

at::Tensor combine(const at::Tensor& rows, const Routing& routing, bool weighted, const at::Tensor& addend) {
  at::Tensor out = at::empty({routing.places.size(0), rows.size(1)}, rows.options());
  launch(CombineArgs{.slots = slots_of(routing),
                     .rows = activation_rows(rows),
                     .addend = activation_rows(addend),
                     .out = activation_rows(out),
                     .width = rows.size(1),
                     .weighted = weighted});
  return out;
}

RoutingGradients combine_backward(const at::Tensor& d_out, const at::Tensor& rows, const Routing& routing,
                                  const RoutingSpec& spec, int64_t spare) {
  RoutingGradients gradients{.rows = empty_rows(rows.size(0), rows.size(1), spare, d_out.options()),
                             .logits = at::empty(routing.scores.sizes(), routing.scores.options()),
                             .weights = at::empty(routing.weights.sizes(), routing.weights.options())};
  launch(CombineBackwardArgs{.slots = slots_of(routing, spec),
                             .d_out = activation_rows(d_out),
                             .rows = activation_rows(rows),
                             .d_rows = activation_rows(gradients.rows),
                             .d_weights = floats(gradients.weights),
                             .d_logits = floats(gradients.logits),
                             .width = rows.size(1)});
  return gradients;
}

}  // namespace upcast::kernels::cuda
