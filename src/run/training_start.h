// The first steps of `train`, which `prepare` and `plan` take too.
#pragma once

#include "src/model/spec.h"
#include "src/run/choose_adapter.h"

namespace upcast {

// Collective. choose_start(), and what can be refused before the model is known.
ChosenAdapter choose_training_start(dist::Job& job, const Config& given, const RunFolder& folder);

// Resolves the settings that depend on the model and on the run so far. The config does not change
// after this. `compute` is precision.compute as resolved for the device, or the setting itself if
// the device is unknown.
Config settle_training(const ChosenAdapter& start, const RunFolder& folder, const ModelSpec& spec,
                       ComputeChoice compute);

}  // namespace upcast
