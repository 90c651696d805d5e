// A base model with one or more adapter sets, as stages and a readout. It says where every weight lies and
// holds none: the frozen ones are in a FrozenBase, and a set's exist once its Parameters are allocated.
#pragma once

#include "src/model/readout/token_nll.h"

namespace upcast {

struct AdapterRequest {
  AdapterConfig config;
  Vocabulary vocabulary;  // `rows` is the same for all the sets of a model
  bool is_reference = false;
};

class Model {
 public:
  // Throws InputError if the files do not fit the config, or an adapter does not fit the model.
  Model(const BaseSource& source, Storage storage, std::span<const AdapterRequest> adapters);
  Model(const BaseSource& source, Storage storage, const AdapterConfig& adapter, const Vocabulary& vocabulary)
      : Model(source, storage, std::array{AdapterRequest{adapter, vocabulary}}) {}
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const ModelSpec& spec() const { return spec_; }  // with the first set's score head
  const BaseLayout& layout() const { return layout_; }
  const LayerFacts& facts() const { return builder_.facts; }
  const std::vector<PlacedStage>& stages() const { return stages_; }

  // In the order of the requests.
  const std::deque<AdapterSet>& adapters() const { return sets_; }
  AdapterSet& adapter(size_t index = 0) { return sets_.at(index); }
  const AdapterSet& adapter(size_t index = 0) const { return sets_.at(index); }
  const AdapterSet* reference() const;  // null if no set is one
  const TokenTables& tables(const AdapterSet& set) const { return tables_[set.index]; }
  const Readout& readout(const AdapterSet& set) const { return *readouts_[set.index]; }

  // fp32, unless autocast_adapter_dtype is off and the base has a 16-bit dtype.
  at::ScalarType trainable_dtype(const AdapterSet& set) const;

  // Everything that merging the set changes. The edits refer to this model.
  ModelEdits edits(const AdapterSet& set) const;
  // Throws InputError if the set has a part that the model's files have no place for.
  void check_mergeable(const AdapterSet& set) const;

 private:
  void add_stack(const StackSpec& stack);
  void add_per_layer_inputs(const StackSpec& stack);
  void place(PlacedStage placement, const std::function<std::unique_ptr<Stage>()>& make);

  BaseLayout layout_;
  ModelSpec spec_;
  std::deque<AdapterSet> sets_;
  Builder builder_;
  std::deque<TokenTables> tables_;  // for each set, like the next
  std::vector<std::unique_ptr<Readout>> readouts_;
  std::vector<PlacedStage> stages_;
};

}  // namespace upcast
