#include "src/model/model.h"

#include "src/model/families/classifiers.h"
#include "src/model/families/contradictions.h"
#include "src/model/families/registry.h"
#include "src/model/layers/block.h"
#include "src/model/layers/per_layer_inputs.h"
#include "src/model/layers/stack_ends.h"
#include "src/model/readout/score.h"
#include "src/support/error.h"

namespace upcast {

Model::Model(const BaseSource& source, Storage storage, std::span<const AdapterRequest> adapters)
    : layout_(with_settled_config(source), storage),
      spec_(read_model_spec(layout_.source().config())),
      builder_{spec_, layout_, sets_} {
  spec_.score = adapters.front().vocabulary.score;
  const auto scores = [](const AdapterRequest& request) { return request.vocabulary.score.has_value(); };
  if (std::ranges::all_of(adapters, scores)) spec_.head_input_scale = 1;
  for (const AdapterRequest& request : adapters) {
    TORCH_CHECK(request.vocabulary.rows == adapters.front().vocabulary.rows,
                "the adapter sets of a model share its token tables");
    AdapterSet& set = sets_.emplace_back(request.config, sets_.size());
    set.is_reference = request.is_reference;
    set.scores = scores(request);
    tables_.emplace_back(builder_, set, request.vocabulary);
  }
  TokenTables::finish(builder_, tables_);
  for (AdapterSet& set : sets_) {
    const std::optional<ScoreHead>& score = adapters[set.index].vocabulary.score;
    readouts_.push_back(score ? make_score_readout(builder_, set, *score)
                              : make_token_nll(tables(set), spec_.logit_softcap));
  }
  refuse_contradictions(spec_, layout_.source());
  for (const StackSpec* stack : spec_.stacks()) add_stack(*stack);
  refuse_stray_tensors(spec_, layout_);

  builder_.facts.describe_distinct("scales", fmt::format("{:.3e} {:.3e} {:.3e}", spec_.embedding_scale,
                                                         spec_.head_input_scale, spec_.logit_softcap));
  builder_.facts.describe_distinct("positions",
                                   fmt::format("{} {}", spec_.relative_buckets, spec_.relative_max_distance));
}

const AdapterSet* Model::reference() const {
  const auto found = std::ranges::find_if(sets_, &AdapterSet::is_reference);
  return found == sets_.end() ? nullptr : &*found;
}

void Model::place(PlacedStage placement, const std::function<std::unique_ptr<Stage>()>& make) {
  builder_.unit = placement.unit;
  PerSet<int64_t> before;
  for (const AdapterSet& set : sets_) before.put(set, set.parameters.size());
  placement.stage = make();
  placement.experts = std::exchange(builder_.expert_hosts, {});
  for (const AdapterSet& set : sets_) {
    const bool trains = placement.training[set].trains || set.parameters.size() > before[set];
    placement.training.put(set, {trains, before[set]});
  }
  stages_.push_back(std::move(placement));
}

void Model::add_stack(const StackSpec& stack) {
  const bool in_encoder = &stack != &spec_.decoder;
  PerSet<const Table*> tokens;
  PerSet<PlacedStage::Training> training;  // the tables' parameters come first, before any stage is placed
  bool is_read = false;
  for (const AdapterSet& set : sets_) {
    tokens.put(set, &tables(set).embedding(stack));
    training.put(set, {.trains = tokens[set]->trains()});
    is_read |= tokens[set]->saved == nullptr;
  }
  const std::vector<TableSlice>& slices = tokens[adapter()]->slices;
  for (size_t slice = 0; is_read && slice + 1 < slices.size(); ++slice) {
    place({.name = stack.embedding,
           .unit = slices[slice].id.unit,
           .in_encoder = in_encoder,
           .backward_reads_weights = false},
          [&] { return make_slice_lookup(tokens, slice); });
  }
  place({.name = stack.embedding,
         .unit = is_read ? slices.back().id.unit : layout_.add_unit(stack.embedding),
         .in_encoder = in_encoder,
         .backward_reads_weights = !stack.project_in.empty(),
         .training = training},
        [&] { return make_stack_input(builder_, stack, tokens); });
  if (stack.per_layer_inputs) add_per_layer_inputs(stack);

  for (const BlockSpec& block : stack.blocks) {
    place({.name = block.name,
           .unit = layout_.add_unit(block.name),
           .in_encoder = in_encoder,
           .is_block = true},
          [&] { return make_block(builder_, block); });
  }
  // The final norm is too small for a gather of its own, and joins the last block's unit.
  place({.name = in_encoder ? "encoder output" : "decoder output",
         .unit = builder_.unit,
         .in_encoder = in_encoder},
        [&] {
          return in_encoder ? make_encoder_output(builder_, stack) : make_decoder_output(builder_, stack);
        });
}

void Model::add_per_layer_inputs(const StackSpec& stack) {
  const PerLayerInputsSpec& spec = stack.per_layer_inputs.value();
  const int64_t tokens = tables_.front().embedding(stack).source.row_count;
  for (const WeightRequest& slice : per_layer_slices(builder_, stack, tokens)) {
    place({.name = spec.table, .unit = layout_.add_unit(spec.table), .backward_reads_weights = false},
          [&] { return make_per_layer_lookup(builder_, slice); });
  }
  place({.name = spec.projection, .unit = layout_.add_unit(spec.projection)},
        [&] { return make_per_layer_inputs(builder_, stack); });
}

at::ScalarType Model::trainable_dtype(const AdapterSet& set) const {
  if (set.config.autocast_adapter_dtype) return at::kFloat;
  return layout_.weights().front().format.dtype;  // the embedding's, which is never quantised
}

void Model::check_mergeable(const AdapterSet& set) const {
  for (const Parameter& parameter : set.parameters.all()) {
    if (!parameter.name.ends_with(".lora_B.bias") || set.mergeable_biases.contains(&parameter)) continue;
    throw InputError(
        "adapter.lora_bias: {} cannot be merged, because that module has no bias in this model. Use the "
        "adapter unmerged, or train without adapter.lora_bias",
        parameter.name);
  }
  tables(set).check_mergeable();
}

ModelEdits Model::edits(const AdapterSet& set) const {
  check_mergeable(set);
  // Only a run that began in checkpoint version 1 gets this far with either fault, and its merge must not
  // inherit them.
  refuse_mixed_windows(spec_, layout_.source().config());
  ModelEdits edits{.dropped = stray_tensors(spec_, layout_), .other_modules = spec_.other_modules};
  tables(set).add_edits(edits);
  if (spec_.score) {
    add_score_edits(spec_, set, edits);
    edits.outer_settings["architectures"] = Json::array({classifier_class(spec_)});
  }
  // A bias may both train and gain an adapter's bias. That makes one edit.
  std::map<WeightId, size_t> replaced;
  for (const auto& make_edit : set.edits) {
    WeightEdit edit = make_edit();
    if (const auto earlier = replaced.find(edit.weight); earlier != replaced.end()) {
      at::Tensor& values = edits.weights[earlier->second].replacement;
      values = edit.delta(values).add(values);
      continue;
    }
    if (edit.replacement.defined()) replaced[edit.weight] = edits.weights.size();
    edits.weights.push_back(std::move(edit));
  }
  return edits;
}

}  // namespace upcast
