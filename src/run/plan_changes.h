// What may change when a run resumes, and what each change does to the rest of the run.
#pragma once

#include "src/run/choose_adapter.h"

namespace upcast {

// Throws InputError for the changes that no run can take, such as another LoRA rank. It needs neither model
// nor data. A new train.epochs takes the place of a train.max_steps that the command does not set.
void settle_resumed_settings(ChosenAdapter& resumed);

// Compares the checkpoint's record with the one that this launch would write. Throws InputError, listing each
// difference, unless checkpoint.allow_changes names them all, and prints them otherwise. Returns the progress
// to resume from. `accepted` is null, or the settings of an earlier launch: changes that were allowed then
// need no second permission, even if that launch stopped before it saved a checkpoint. Without `train`,
// the data is taken to be unchanged, and the batch must not be in tokens.
Progress resume_under(const Config& config, const RunRecord& now, const TokenStore* train,
                      const ChosenAdapter& resumed, const Json& accepted, bool new_template);

}  // namespace upcast
