// The first steps of `train`, which `prepare` and `plan` take too.
#pragma once

#include "src/model/spec.h"
#include "src/run/choose_adapter.h"

namespace upcast {

// Collective. choose_start(), and what can be refused before the model is known.
ChosenAdapter choose_training_start(dist::Job& job, const Config& given, const RunFolder& folder);

// Settles what depends on the model and the run so far. The config does not change after this. `compute` is
// the hardware's answer to precision.compute, or that setting itself where the hardware is not known.
Config settle_training(const ChosenAdapter& start, const RunFolder& folder, const ModelSpec& spec,
                       ComputeChoice compute);

}  // namespace upcast
