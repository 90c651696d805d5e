// A base model with an adapter, as stages and a head. It says where every weight lies and holds none: the
// frozen ones are in a FrozenBase, and the adapter's exist once its Parameters are allocated.
#pragma once

#include "src/adapter/peft_tensors.h"
#include "src/model/head.h"

namespace upcast {

// Settings that select nothing, for a model as it is.
AdapterConfig no_adapter();

class Model {
 public:
  // Throws InputError if the files do not fit the config, or the adapter does not fit the model.
  Model(const BaseSource& source, Storage storage, const AdapterConfig& adapter,
        const Vocabulary& vocabulary);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const ModelSpec& spec() const { return spec_; }
  const BaseLayout& layout() const { return layout_; }
  const Adapter& adapter() const { return adapter_; }
  Parameters& parameters() { return adapter_.parameters; }
  const Parameters& parameters() const { return adapter_.parameters; }
  const std::vector<PlacedStage>& stages() const { return stages_; }
  const Head& head() const { return head_; }
  int64_t expert_layers() const { return builder_.expert_layers; }

  // Everything that a merge changes. The edits refer to this model.
  std::vector<WeightEdit> merge_edits(MergeOptions& options) const;
  // Throws InputError if the adapter has a part that the model's files have no place for.
  void check_mergeable() const;
  // The adapter's tensors, and settings under which PEFT loads them and computes the same.
  PeftExport peft_export() const;
  // PEFT saves copies of some frozen tensors too, and loading puts them in the base's place. Throws
  // InputError if the file has one that differs from the base, or any other tensor that the adapter has no
  // use for.
  void check_unused(const StartingTensors& tensors) const;

 private:
  void check_exportable() const;
  void add_stack(const StackSpec& stack);
  void place(PlacedStage placement, const std::function<std::unique_ptr<Stage>()>& make);

  ModelSpec spec_;
  BaseLayout layout_;
  Adapter adapter_;
  Builder builder_;
  TokenTables tables_;
  Head head_;
  std::vector<PlacedStage> stages_;
};

}  // namespace upcast
