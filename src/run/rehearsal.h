// Takes a command's steps up to its first pass, without a device and without writing to the run, so that what
// the command would refuse is refused with the same message. With a base that has no weights yet, that is all
// that config.json, the tokenizer, the data and the adapter can show. These functions are collective.
#pragma once

#include "src/run/set_up.h"

namespace upcast {

struct RehearsalOptions {
  std::optional<ComputeChoice> compute;  // the hardware's, if this is where the run will train
  bool reads_data = true;                // otherwise the tokenizer is not needed either
  bool obeys_time_limit = false;
};

struct Rehearsal {
  Config config;
  PreparedData data;
  BuiltModel built;  // whose parameters have no values
};

// Of `train`, from choose_training_start(). The data is left in the cache.
Rehearsal rehearse_training(dist::Job& job, const ChosenAdapter& start, const RunFolder& folder,
                            const OpenedBase& base, const RehearsalOptions& options);

// Of build_model(), for the commands that use a trained adapter, and of the merge's checks if `merges`.
void rehearse_use(dist::Job& job, const ChosenAdapter& chosen, const OpenedBase& base,
                  const PreparedData& data, bool merges);

}  // namespace upcast
