// PiSSA and LoftQ in a job: the SVDs, shared over the ranks, and the shifts that they give the base. A
// checkpoint and an exported adapter both hold the shifts, so only a run's first launch decomposes anything.
#pragma once

#include "src/adapter/decomposition.h"
#include "src/run/set_up.h"

namespace upcast {

// Collective. Gives the set its first values, and returns this rank's share of the shifts' factors, by name.
NamedTensors start_decomposed(const Platform& platform, const Config& config, const Model& model,
                              KnownStarts& known);

// Collective. Fills in `built.shifts` from the checkpoint or the folder of `chosen`, or else from `share`.
void load_shifts(const Platform& platform, const ChosenAdapter& chosen, const NamedTensors& share,
                 const BuiltModel& built);

// For a checkpoint. Empty if the base has no shifts.
std::vector<SavedTensor> saved_shifts(const Model& model);

}  // namespace upcast
