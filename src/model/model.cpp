#include "src/model/model.h"

#include <fmt/ranges.h>

#include "src/model/block.h"
#include "src/model/contradictions.h"
#include "src/model/families.h"
#include "src/model/stack_ends.h"
#include "src/support/error.h"
#include "src/support/log.h"

namespace upcast {

AdapterConfig no_adapter() {
  return {.target_modules = {}};
}

Model::Model(const BaseSource& source, Storage storage, const AdapterConfig& adapter,
             const Vocabulary& vocabulary)
    : spec_(read_model_spec(source.config())),
      layout_(source, storage),
      adapter_(adapter),
      builder_{spec_, layout_, adapter_},
      tables_(builder_, vocabulary),
      head_(spec_, tables_) {
  refuse_contradictions(spec_, source);
  for (const StackSpec* stack : spec_.stacks()) add_stack(*stack);
  refuse_stray_tensors(spec_, layout_);
  check_exportable();

  // PEFT accepts a list in which only some names fit, and a saved adapter's list cannot be corrected here.
  const std::vector<std::string> unmatched = adapter_.targets.unmatched();
  if (unmatched.empty()) return;
  if (!adapter.init_from) throw InputError("{}", fmt::join(unmatched, "\n"));
  for (const std::string& message : unmatched) warn("{}", message);
}

void Model::place(PlacedStage placement, const std::function<std::unique_ptr<Stage>()>& make) {
  builder_.unit = placement.unit;
  placement.first_parameter = adapter_.parameters.size();
  placement.stage = make();
  placement.trains |= adapter_.parameters.size() > placement.first_parameter;
  stages_.push_back(std::move(placement));
}

void Model::add_stack(const StackSpec& stack) {
  const bool in_encoder = &stack != &spec_.decoder;
  const Table& tokens = tables_.embedding(stack);
  for (size_t slice = 0; !tokens.saved && slice + 1 < tokens.slices.size(); ++slice) {
    place({.name = tokens.module,
           .unit = tokens.slices[slice].id.unit,
           .in_encoder = in_encoder,
           .backward_reads_weights = false},
          [&] { return make_slice_lookup(tokens, slice); });
  }
  place({.name = tokens.module,
         .unit = tokens.saved ? layout_.add_unit(tokens.module) : tokens.slices.back().id.unit,
         .in_encoder = in_encoder,
         .backward_reads_weights = !stack.project_in.empty(),
         .trains = tokens.trains()},
        [&] { return make_stack_input(builder_, stack, tokens); });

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

void Model::check_mergeable() const {
  for (const Parameter& parameter : adapter_.parameters.all()) {
    if (!parameter.name.ends_with(".lora_B.bias") || builder_.mergeable_biases.contains(&parameter)) continue;
    throw InputError(
        "adapter.lora_bias: {} cannot be merged, because that module has no bias in this model. Use the "
        "adapter unmerged, or train without adapter.lora_bias",
        parameter.name);
  }
  tables_.check_mergeable();
}

std::vector<WeightEdit> Model::merge_edits(MergeOptions& options) const {
  check_mergeable();
  // Only a run that began in checkpoint version 1 gets this far with either fault, and its merge must not
  // inherit them.
  refuse_mixed_windows(spec_, layout_.source().config());
  std::ranges::move(stray_tensors(spec_, layout_), std::back_inserter(options.dropped));
  std::vector<WeightEdit> edits;
  tables_.add_to_merge(edits, options);
  // A bias may both train and gain an adapter's bias. That makes one edit.
  std::map<WeightId, size_t> replaced;
  for (const EditRecipe& recipe : builder_.edits) {
    WeightEdit edit = recipe();
    if (const auto earlier = replaced.find(edit.weight); earlier != replaced.end()) {
      at::Tensor& values = edits[earlier->second].replacement;
      values = edit.delta(values).add(values);
      continue;
    }
    if (edit.replacement.defined()) replaced[edit.weight] = edits.size();
    edits.push_back(std::move(edit));
  }
  return edits;
}

}  // namespace upcast
