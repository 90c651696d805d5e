// The config.json of a merge, which describes the tensors that are written whatever the source's said.
#pragma once

#include <vector>

#include "src/merge/merge.h"

namespace upcast {

struct WrittenWeight {
  std::string name;  // in transformers
  WeightRole role = WeightRole::other;
  const StoredWeight* stored = nullptr;
  bool widened = false;  // the source had it quantised
};

// `weights` are all of the model's, copied or written anew. Throws InputError if no config describes them.
Json merged_config(const BaseSource& source, const ModelEdits& edits, const MergeOptions& options,
                   const std::vector<WrittenWeight>& weights);

}  // namespace upcast
