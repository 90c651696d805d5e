// A mixture of experts: a router chooses a few for each token, and tokens are grouped by expert.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "src/model/branch.h"
#include "src/model/expert_linear.h"
#include "src/model/linear.h"

namespace upcast {
namespace {

Linear make_router(Builder& builder, const ExpertsSpec& spec) {
  const std::string module = spec.module + ".gate";
  const WeightRequest request{.name = expert_layer_tensor(builder.layout.source(), spec, "gate.weight"),
                              .shape = {spec.count, builder.spec.hidden}};
  Linear::Part part = select_linear(builder, module, request, /*in_all_linear=*/false);
  part.weight = builder.weight(module, request, /*decays=*/true);
  Linear router(builder.adapter, {part});
  router.add_edits(builder);
  return router;
}

std::span<const int64_t> span_of(const at::Tensor& host) {
  return {host.const_data_ptr<int64_t>(), static_cast<size_t>(host.numel())};
}

// A slot is one of a token's choices: slot s belongs to token s / chosen.
class Experts : public Branch {
 public:
  Experts(Builder& builder, const ExpertsSpec& spec)
      : spec_(spec),
        layer_(builder.expert_layers++),
        function_(builder.spec.activation),
        router_(make_router(builder, spec)),
        gate_up_(builder, spec, ExpertLinear::Kind::gate_up),
        down_(builder, spec, ExpertLinear::Kind::down) {
    if (!spec.sigmoid) return;
    const std::string name = "e_score_correction_bias";
    const WeightRequest request{expert_layer_tensor(builder.layout.source(), spec, name), {spec.count}};
    choice_bias_ = builder.frozen(request);
    if (builder.adapter.targets.saves(spec.module)) builder.saved_buffers[spec.module + "." + name] = request;
  }

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, const Stream& /*context*/) const override {
    // Routing is fp32 under any compute type, because a rounding error there changes the experts.
    const at::Tensor logits = router_.forward(pass.with_compute(kernels::Compute::fp32), x.to(at::kFloat));
    const at::Tensor scores = spec_.sigmoid ? logits.sigmoid() : logits.softmax(1);
    const at::Tensor choices =
        std::get<1>((choice_bias_ ? scores + pass.vector(choice_bias_) : scores).topk(spec_.chosen, 1));

    const at::Tensor slot_experts = choices.flatten();
    const at::Tensor order = slot_experts.argsort(/*stable=*/true, 0);
    const at::Tensor load =
        at::zeros({spec_.count}, order.options()).scatter_add_(0, slot_experts, at::ones_like(order));
    if (pass.expert_load.defined()) pass.expert_load[layer_].add_(load);
    const at::Tensor counts = load.cpu();  // the layer's one wait for the device

    const StagePass sorted = in_order(pass, order);
    const at::Tensor wide = gate_up_.forward(sorted, sort(x, order), span_of(counts));
    const at::Tensor activated = pass.kernels->activation_forward(wide, function_, /*gated=*/true);
    const at::Tensor outputs = unsort(down_.forward(sorted, activated, span_of(counts)), order);
    pass.save({x, scores, choices, order, counts, wide, outputs});
    return mix(scores, choices).unsqueeze(1).bmm(outputs.to(at::kFloat)).squeeze(1).to(x.scalar_type());
  }

  at::Tensor backward(const StagePass& pass, const at::Tensor& dy, Stream& /*d_context*/) const override {
    const auto saved = pass.restore();
    const auto& [x, scores, choices, order] = std::tie(saved[0], saved[1], saved[2], saved[3]);
    const auto& [counts, wide, outputs] = std::tie(saved[4], saved[5], saved[6]);
    const at::Tensor weights = mix(scores, choices);

    const StagePass sorted = in_order(pass, order);
    const at::Tensor d_outputs = sort(dy, order).mul_(weights.flatten().index_select(0, order).unsqueeze(1));
    const at::Tensor d_activated =
        down_.backward(sorted, pass.kernels->activation_forward(wide, function_, /*gated=*/true),
                       span_of(counts), d_outputs);
    const at::Tensor d_wide = pass.kernels->activation_backward(d_activated, wide, function_, /*gated=*/true);
    const at::Tensor d_slots =
        unsort(gate_up_.backward(sorted, sort(x, order), span_of(counts), d_wide), order);

    at::Tensor d_weights = outputs.to(at::kFloat).bmm(dy.to(at::kFloat).unsqueeze(2)).squeeze(2);
    if (spec_.renormalise) {
      d_weights = (d_weights - (d_weights * weights).sum(1, true)) / scores.gather(1, choices).sum(1, true);
    }
    const at::Tensor d_scores = at::zeros_like(scores).scatter_(1, choices, d_weights);
    const at::Tensor d_logits =
        scores * (spec_.sigmoid ? d_scores * (1 - scores) : d_scores - (d_scores * scores).sum(1, true));
    return router_.backward(pass.with_compute(kernels::Compute::fp32), x.to(at::kFloat), d_logits)
        .add_(d_slots.sum(1, false, at::kFloat))
        .to(x.scalar_type());
  }

 private:
  // fp32 [tokens, chosen]
  at::Tensor mix(const at::Tensor& scores, const at::Tensor& choices) const {
    const at::Tensor chosen = scores.gather(1, choices);
    return spec_.renormalise ? chosen / chosen.sum(1, true) : chosen;
  }

  // From a row per token to a row per slot, sorted by expert.
  at::Tensor sort(const at::Tensor& rows, const at::Tensor& order) const {
    return rows.index_select(0, order.floor_divide(spec_.chosen));
  }

  // From sorted slots to [tokens, chosen, width]. A sum over that needs no atomics, and so is repeatable.
  at::Tensor unsort(const at::Tensor& slots, const at::Tensor& order) const {
    return at::empty_like(slots).index_copy_(0, order, slots).view({-1, spec_.chosen, slots.size(1)});
  }

  // Only a probe asks which example a sorted row is from.
  StagePass in_order(const StagePass& pass, const at::Tensor& order) const {
    return pass.probe ? pass.with_rows({sort(pass.rows.keys, order), sort(pass.rows.examples, order.cpu())})
                      : pass;
  }

  ExpertsSpec spec_;
  int64_t layer_;  // among the expert layers
  kernels::Activation function_;
  Linear router_;
  ExpertLinear gate_up_;
  ExpertLinear down_;
  ModuleWeight choice_bias_;
};

}  // namespace

std::unique_ptr<Branch> make_branch(Builder& builder, const ExpertsSpec& spec) {
  return std::make_unique<Experts>(builder, spec);
}

}  // namespace upcast
