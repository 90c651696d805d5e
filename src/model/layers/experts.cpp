#include "src/model/layers/experts.h"

#include <cmath>
#include <numeric>

#include "src/model/layers/expert_linear.h"
#include "src/model/layers/linear.h"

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

// Routing is fp32 under any compute type, because a rounding error there changes the experts.
class Router {
 public:
  Router(Builder& builder, const ExpertsSpec& layer)
      : spec_(layer.router),
        experts_(layer.count),
        linear_(Linear::outside_all_linear(builder, layer.module + "." + spec_.module,
                                           {layer.in_files(builder.layout.source(), spec_.module + ".weight"),
                                            {layer.count, builder.spec.hidden}})),
        load_(builder.facts.add_counters(layer.count, load_metrics)) {
    builder.facts.describe("routing", fmt::format("{} {} {}", layer.count, spec_.chosen, spec_.renormalise));
  }

  // Call it once the experts are declared: the bias follows their weights in the unit.
  void add_choice_bias(Builder& builder, const ExpertsSpec& layer) {
    if (spec_.choice_bias.empty()) return;
    const WeightRequest request{layer.in_files(builder.layout.source(), spec_.choice_bias), {layer.count}};
    choice_bias_ = builder.frozen(request);
    for (AdapterSet& set : builder.sets) {
      if (set.targets.saves(layer.module))
        set.saved_buffers[layer.module + "." + spec_.choice_bias] = request;
    }
  }

  kernels::Routing forward(const StagePass& pass, const at::Tensor& x) const {
    const at::Tensor logits = linear_.forward(in_fp32(pass), x.to(at::kFloat));
    return pass.kernels->route(
        logits, routing_spec(pass),
        pass.counters.defined() ? pass.counters.narrow(0, load_, experts_) : at::Tensor());
  }

  // The gradient of `x` through the logits, in fp32.
  at::Tensor backward(const StagePass& pass, const at::Tensor& x, const at::Tensor& d_logits) const {
    return linear_.backward(in_fp32(pass), linear_.needs_input(pass) ? x.to(at::kFloat) : at::Tensor(),
                            d_logits);
  }

  // kernels::Routing has a score for each expert, and three numbers for each choice.
  Footprint footprint(const StagePass& pass) const {
    return Footprint{.kept = kFloatBytes * (experts_ + 3 * spec_.chosen)} +
           linear_.footprint(in_fp32(pass), /*has_spare=*/false);
  }

  kernels::RoutingSpec routing_spec(const StagePass& pass) const {
    return {spec_.chosen, spec_.sigmoid, spec_.renormalise, pass.vector(choice_bias_)};
  }

 private:
  static StagePass in_fp32(const StagePass& pass) { return pass.with_compute(kernels::Compute::fp32); }

  RouterSpec spec_;
  int64_t experts_;
  Linear linear_;
  int64_t load_;  // the offset of its counters
  ModuleWeight choice_bias_;
};

// Route, dispatch, compute, combine. Between dispatch and combine there is a row for each choice of each
// token, sorted by expert.
class Experts : public Branch {
  struct Record {
    at::Tensor x;
    kernels::Routing routing;
    at::Tensor wide;     // [rows, 2 * width]
    at::Tensor outputs;  // [rows, hidden]
  };

 public:
  Experts(Builder& builder, const ExpertsSpec& spec)
      : hidden_(builder.spec.hidden),
        width_(spec.width),
        chosen_(spec.router.chosen),
        function_(spec.activation),
        router_(builder, spec),
        gate_up_(builder, spec, ExpertLinear::Kind::gate_up),
        down_(builder, spec, ExpertLinear::Kind::down) {
    router_.add_choice_bias(builder, spec);
    builder.facts.describe_distinct("activation", std::to_string(static_cast<int>(function_)));
  }

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, SharedTensors& /*shared*/) const override {
    const kernels::Routing routing = router_.forward(pass, x);
    const StagePass sorted = in_order(pass, routing);
    const at::Tensor wide = gate_up_.forward(sorted, dispatch(pass, x, routing), routing.ends);
    const at::Tensor outputs = down_.forward(sorted, activate(pass, wide), routing.ends);
    pass.save(Record{x, routing, wide, outputs});
    return pass.kernels->combine(outputs, routing, /*weighted=*/true, {});
  }

  // The sorted rows and their activation are several times a token's size, so they are computed again.
  at::Tensor backward(const StagePass& pass, const at::Tensor& dy,
                      SharedTensors& /*gradients*/) const override {
    const auto [x, routing, wide, outputs] = pass.restore<Record>();
    const StagePass sorted = in_order(pass, routing);
    const kernels::RoutingGradients gradients =
        pass.kernels->combine_backward(dy, outputs, routing, router_.routing_spec(pass), down_.spare(pass));
    const at::Tensor d_activated = down_.backward(
        sorted, down_.needs_input(pass) ? activate(pass, wide) : at::Tensor(), routing.ends, gradients.rows);
    const at::Tensor d_wide =
        pass.kernels->activation_backward(d_activated, wide, function_, /*gated=*/true, gate_up_.spare(pass));
    const at::Tensor d_rows = gate_up_.backward(
        sorted, gate_up_.needs_input(pass) ? dispatch(pass, x, routing) : at::Tensor(), routing.ends, d_wide);
    return pass.kernels->combine(d_rows, routing, /*weighted=*/false,
                                 router_.backward(pass, x, gradients.logits));
  }

  Footprint footprint(const StagePass& pass) const override {
    const int64_t per_row =
        pass.bytes(2 * width_ + hidden_) + gate_up_.footprint(pass).kept + down_.footprint(pass).kept;
    return Footprint{.kept = chosen_ * per_row, .temporary = chosen_ * pass.bytes(3 * width_ + 4 * hidden_)} +
           router_.footprint(pass);
  }

  bool keeps_input(const StagePass& /*pass*/) const override { return true; }

 private:
  at::Tensor dispatch(const StagePass& pass, const at::Tensor& x, const kernels::Routing& routing) const {
    return pass.kernels->dispatch(x, routing, gate_up_.spare(pass));
  }

  at::Tensor activate(const StagePass& pass, const at::Tensor& wide) const {
    return pass.kernels->activation_forward(wide, function_, /*gated=*/true, down_.spare(pass));
  }

  // Only a probe asks which example a sorted row is from.
  StagePass in_order(const StagePass& pass, const kernels::Routing& routing) const {
    if (!pass.probe) return pass;
    const at::Tensor tokens = routing.places.flatten().argsort().floor_divide(chosen_);
    return pass.with_rows(
        {pass.rows.keys.index_select(0, tokens), pass.rows.examples.index_select(0, tokens.cpu())});
  }

  int64_t hidden_;
  int64_t width_;
  int64_t chosen_;
  kernels::Activation function_;
  Router router_;
  ExpertLinear gate_up_;
  ExpertLinear down_;
};

}  // namespace

std::unique_ptr<Branch> make_branch(Builder& builder, const ExpertsSpec& spec) {
  return std::make_unique<Experts>(builder, spec);
}

}  // namespace upcast
