#include <ATen/TensorOperators.h>
#include <fmt/format.h>

#include "kernels/checks/trial.h"

namespace upcast::kernels::checks {
namespace {

Outputs run(Trial& trial, const RoutingSetup& setup) {
  const RowsSetup& shape = setup.rows;
  const at::Tensor logits = trial.uniform({shape.tokens, setup.experts}, -3, 3);
  if (shape.values == Values::extreme) logits.select(1, setup.experts - 1).add_(20);  // every token's best
  if (shape.values == Values::non_finite) with_element(logits, setup.experts + 1, kNan);
  RoutingSpec spec{setup.chosen, setup.sigmoid, setup.renormalise, {}, setup.groups, setup.kept_groups};
  if (setup.sigmoid) spec.bias = trial.place(trial.uniform({setup.experts}), at::kBFloat16);
  if (setup.scaled) {
    spec.scale = 2.5;
    spec.scales = trial.place(trial.uniform({setup.experts}, 0.1F, 0.5F), at::kBFloat16);
  }
  const at::Tensor load = trial.place(trial.integers({setup.experts}, 9), at::kFloat);
  const Routing routing = trial.kernels.route(trial.place(logits), spec, load);

  const auto rows = [&](int64_t count, at::ScalarType dtype) {
    return trial.place(trial.uniform({count, shape.width + 8}), dtype).narrow(1, 0, shape.width);
  };
  const at::Tensor x = rows(shape.tokens, shape.dtype);
  const at::Tensor results = rows(shape.tokens * setup.chosen, shape.dtype);
  const RoutingGradients gradients = trial.kernels.combine_backward(x, results, routing, spec, 64);
  return {{"the scores", routing.scores, kSumTolerance},
          {"the choices", routing.choices},
          {"the weights", routing.weights, kSumTolerance},
          {"the places", routing.places},
          {"the ends", routing.ends},
          {"the load", load},
          {"the sorted rows", trial.kernels.dispatch(x, routing, 64)},
          {"the mixture", trial.kernels.combine(results, routing, true, {}), kSumTolerance},
          {"the sum", trial.kernels.combine(results, routing, false, rows(shape.tokens, at::kFloat)),
           kSumTolerance},
          {"the rows' gradient", gradients.rows, kSumTolerance},
          {"the weights' gradient", gradients.weights, kSumTolerance},
          // A difference of sums over the width, which may cancel altogether.
          {"the logits' gradient", gradients.logits, kSumTolerance * std::sqrt(shape.width), Scale::one}};
}

}  // namespace

Case routing_case(const RoutingSetup& setup) {
  const std::string name =
      fmt::format("{} {}x{}, {} of {} experts in {} of {} groups{}{}{}{}", c10::toString(setup.rows.dtype),
                  setup.rows.tokens, setup.rows.width, setup.chosen, setup.experts, setup.kept_groups,
                  setup.groups, word_if(setup.sigmoid, " sigmoid"), word_if(setup.scaled, " scaled"),
                  word_if(setup.renormalise, " renormalised"), suffix(setup.rows.values));
  return make_case("routing", name, [setup](Trial& trial) { return run(trial, setup); });
}

}  // namespace upcast::kernels::checks
