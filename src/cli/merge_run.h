// Merging a run's adapter, for `upcast merge` and for merge.after_training.
#pragma once

#include "src/train/run.h"

namespace upcast {

// Throws InputError if merge.output cannot be used. Not collective.
void check_merge(const Run& run, const MergeConfig& settings);

// Collective. With evaluation data, it also scores the base, the base with the adapter, and the merged model.
void merge_run(const Platform& platform, const Run& run, const MergeConfig& settings,
               std::optional<int64_t> step);

}  // namespace upcast
