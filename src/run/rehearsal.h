// A rehearsal is a dry run of a command's set-up, without a device and without writing to the run. It fails
// early, with the same messages as the command would. If the base's weights are not downloaded yet, it checks
// only what config.json, the tokenizer, the data and the adapter show. These functions are collective.
#pragma once

#include "src/run/set_up.h"

namespace upcast {

struct RehearsalOptions {
  std::optional<ComputeChoice> compute;  // the device's compute type, if the run will train on this hardware
  bool reads_data = true;                // otherwise the tokenizer is not needed either
  bool obeys_time_limit = false;
};

struct Rehearsal {
  Config config;
  PreparedData data;
  BuiltModel built;     // whose parameters have no values
  Position plan_start;  // as in Progress
};

// Rehearses `train`. `start` comes from choose_training_start(). The tokenized data is left in the cache.
Rehearsal rehearse_training(dist::Job& job, const ChosenAdapter& start, const RunFolder& folder,
                            const OpenedBase& base, const RehearsalOptions& options);

// Rehearses build_model() for eval, merge and export and, if `merges`, the checks of the merge's settings.
void rehearse_use(dist::Job& job, const ChosenAdapter& chosen, const OpenedBase& base,
                  const PreparedData& data, bool merges);

}  // namespace upcast
