// The adapter and merged model that `train` still has to write when its loop has ended. `idle` means that
// this launch had nothing to train.
#pragma once

#include "src/run/publish.h"
#include "src/train/trainer.h"

namespace upcast {

struct OwedOutputs {
  bool adapter = false;
  bool merge = false;
};

// Collective. Outputs that a finished run already wrote are not owed again, because the user may have
// replaced them with other steps. `folder` is as it was when the launch began.
OwedOutputs outputs_owed(dist::Job& job, const Config& config, const Outcome& outcome,
                         const RunFolder& folder, bool idle);

// Collective. On entry, `trained` has the last step's parameters. If the run's result is an earlier step,
// that step's parameters are loaded into its model, and stay there.
void write_owed_outputs(const Platform& platform, Trained trained, const Progress& progress, OwedOutputs owed,
                        const PreparedData& data, bool idle);

}  // namespace upcast
