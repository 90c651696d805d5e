#include "src/model/layers/per_layer_inputs.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include <cmath>
#include <numbers>

#include "kernels/spare.h"
#include "src/model/layers/gate.h"
#include "src/model/layers/linear.h"
#include "src/model/layers/norm.h"
#include "src/model/tables/slice_rows.h"
#include "src/support/error.h"

namespace upcast {
namespace {

// In SharedTensors: the table's rows so far, in fp32, and then the inputs, [tokens, blocks, width].
constexpr const char* kPerLayer = "per-layer inputs";

class Lookup : public Stage {
 public:
  Lookup(Builder& builder, const WeightRequest& slice)
      : first_row_(slice.first_row), slice_(builder.frozen(slice)) {}

  Activations forward(const StagePass& pass, Activations state) const override {
    const at::Tensor partial = first_row_ == 0 ? at::Tensor() : state.shared.get(kPerLayer);
    state.shared.put(kPerLayer,
                     pass.kernels->look_up(pass.matrix(slice_), first_row_, pass.tokens->ids, partial));
    return state;
  }

  Activations backward(const StagePass& /*pass*/, Activations gradient) const override { return gradient; }

 private:
  int64_t first_row_;
  ModuleWeight slice_;
};

class Inputs : public Stage {
  struct Record {
    at::Tensor x;
  };

 public:
  // The model divides the projection by sqrt(hidden), which the norm undoes but for its epsilon.
  Inputs(Builder& builder, const PerLayerInputsSpec& spec, int64_t blocks)
      : table_(spec.table),
        hidden_(builder.spec.hidden),
        blocks_(blocks),
        projection_(
            Linear::projections(builder, {spec.projection}, hidden_, {blocks * spec.width}, /*bias=*/false)),
        norm_(builder, {spec.norm.module, spec.norm.eps * static_cast<float>(hidden_)}, spec.width) {}

  Activations forward(const StagePass& pass, Activations state) const override {
    const at::Tensor rows = state.shared.get(kPerLayer).view({-1, norm_.width()});
    if (pass.probe)
      pass.probe->check(table_ + " (a row that was looked up, forward)", TensorKind::base_weight, rows,
                        pass.rows);
    const at::Tensor x = state.hidden.to(pass.dtype());
    const at::Tensor normed =
        norm_.forward(pass, projection_.forward(pass, x).view(rows.sizes()), {}, {}).out;
    pass.save(Record{projection_.kept(pass, x)});
    const at::Tensor sum = normed.add(rows, std::sqrt(norm_.width())).div_(std::numbers::sqrt2);
    state.shared.put(kPerLayer, sum.to(pass.dtype()).view({-1, blocks_, norm_.width()}));
    return state;
  }

  Activations backward(const StagePass& pass, Activations gradient) const override {
    const at::Tensor x = pass.restore<Record>().x;
    const at::Tensor d_sum = gradient.shared.take_gradient(kPerLayer).div_(std::numbers::sqrt2);
    const at::Tensor d_projected = norm_.backward(pass, d_sum.flatten(0, 1), {}, {pass.dtype()}).rounded;
    gradient.hidden = gradient.hidden + projection_.backward(pass, x, d_projected.view({d_sum.size(0), -1}));
    gradient.branch.reset();
    return gradient;
  }

  // Only blocks are recomputed, so what it keeps lasts for the round too.
  Footprint footprint(const StagePass& pass) const override {
    const int64_t all = blocks_ * norm_.width();
    const int64_t kept = blocks_ * norm_.footprint(pass.bytes(1)).kept + pass.bytes(hidden_) +
                         projection_.footprint(pass, /*has_spare=*/false).kept;
    return {.temporary = 3 * kFloatBytes * all, .shared = kept + (pass.bytes(1) + kFloatBytes) * all};
  }

 private:
  std::string table_;
  int64_t hidden_;
  int64_t blocks_;
  Linear projection_;
  Norm norm_;
};

class PerLayerGate : public Branch {
  struct Record {
    at::Tensor x;
    at::Tensor inputs;  // of all the blocks
    at::Tensor gate;
    at::Tensor gated;
  };

 public:
  PerLayerGate(Builder& builder, const PerLayerGateSpec& spec)
      : width_(builder.spec.decoder.per_layer_inputs.value().width),
        block_(spec.block),
        function_(spec.activation),
        gate_(Linear::projections(builder, {spec.gate}, builder.spec.hidden, {width_}, /*bias=*/false)),
        output_(
            Linear::projections(builder, {spec.projection}, width_, {builder.spec.hidden}, /*bias=*/false)) {}

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, SharedTensors& shared) const override {
    const at::Tensor inputs = shared.get(kPerLayer);
    const at::Tensor gate = gate_.forward(pass, x);
    const at::Tensor gated =
        apply_gate(pass, gated_rows(gate, inputs.select(1, block_)), function_, output_.spare(pass));
    at::Tensor y = output_.forward(pass, gated);
    pass.save(Record{gate_.kept(pass, x), inputs, gate, output_.kept(pass, gated)});
    return y;
  }

  at::Tensor backward(const StagePass& pass, const at::Tensor& dy, SharedTensors& gradients) const override {
    const auto [x, inputs, gate, gated] = pass.restore<Record>();
    const at::Tensor d_gated = output_.backward(pass, gated, dy);
    const at::Tensor d_gate = kernels::empty_rows(gate.size(0), width_, gate_.spare(pass), gate.options());
    pass.kernels->gate_backward(gated_rows(d_gate, d_gated), d_gated.unsqueeze(1),
                                gated_rows(gate, inputs.select(1, block_)), function_);
    // Every block writes its own part.
    at::Tensor& d_inputs = gradients.gradient(kPerLayer);
    if (!d_inputs.defined()) d_inputs = at::empty(inputs.sizes(), inputs.options().dtype(at::kFloat));
    d_inputs.select(1, block_).copy_(d_gated);
    return gate_.backward(pass, x, d_gate);
  }

  Footprint footprint(const StagePass& pass) const override {
    return Footprint{.kept = pass.bytes(width_)} + gate_.footprint(pass) +
           output_.footprint_with_input(pass, width_);
  }

  bool keeps_input(const StagePass& pass) const override { return gate_.needs_input(pass); }

 private:
  int64_t width_;
  int64_t block_;
  kernels::Activation function_;
  Linear gate_;
  Linear output_;
};

}  // namespace

std::vector<WeightRequest> per_layer_slices(Builder& builder, const StackSpec& stack, int64_t tokens) {
  const PerLayerInputsSpec& spec = stack.per_layer_inputs.value();
  if (tokens > spec.vocabulary) {
    throw InputError(
        "the vocabulary needs {} rows, and {} has {} and cannot grow. Use tokens that the tokenizer already "
        "has, such as its <unused> ones, in place of new ones",
        tokens, spec.table, spec.vocabulary);
  }
  for (AdapterSet& set : builder.sets) {
    if (set.config.type == AdapterType::full)
      throw InputError(
          "adapter.type: full trains every weight, and Upcast cannot train {}. Use adapter.type=lora",
          spec.table);
    if (set.targets.adapts_module(spec.table, /*in_all_linear=*/false) || set.targets.saves(spec.table))
      throw InputError("the adapter's settings select {}, which Upcast cannot train. Leave it out",
                       spec.table);
  }
  const int64_t width = std::ssize(stack.blocks) * spec.width;
  const int64_t step = rows_per_slice(builder.spec, width);
  std::vector<WeightRequest> slices;
  for (int64_t first = 0; first < spec.vocabulary; first += step) {
    slices.push_back({.name = spec.table + ".weight",
                      .shape = {spec.vocabulary, width},
                      .first_row = first,
                      .row_count = std::min(step, spec.vocabulary - first)});
  }
  return slices;
}

std::unique_ptr<Stage> make_per_layer_lookup(Builder& builder, const WeightRequest& slice) {
  return std::make_unique<Lookup>(builder, slice);
}

std::unique_ptr<Stage> make_per_layer_inputs(Builder& builder, const StackSpec& stack) {
  return std::make_unique<Inputs>(builder, stack.per_layer_inputs.value(), std::ssize(stack.blocks));
}

std::unique_ptr<Branch> make_branch(Builder& builder, const PerLayerGateSpec& spec) {
  return std::make_unique<PerLayerGate>(builder, spec);
}

}  // namespace upcast
