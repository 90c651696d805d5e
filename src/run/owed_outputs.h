// The outputs that `train` writes when its loop has ended. `idle` means that this launch had nothing to
// train.
#pragma once

#include "src/run/publish.h"
#include "src/train/trainer.h"

namespace upcast {

struct OwedOutputs {
  bool adapter = false;
  bool merge = false;
};

// Collective. Once a run has written its outputs, the user may have put other steps in their place, and those
// stay. `folder` is as it was when the launch began.
OwedOutputs outputs_owed(dist::Job& job, const Config& config, const Outcome& outcome,
                         const RunFolder& folder, bool idle);

// Collective. `trained` comes with the values of the last step, and its model is left with those of the
// result.
void write_owed_outputs(const Platform& platform, Trained trained, const Progress& progress, OwedOutputs owed,
                        const PreparedData& data, bool idle);

}  // namespace upcast
