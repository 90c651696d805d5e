// Giving every rank the same trainable values, and telling one set of values from another.
#pragma once

#include "src/adapter/parameters.h"
#include "src/checkpoint/checkpoint.h"
#include "src/engine/platform.h"

namespace upcast {

// Collective. `values` gives each parameter's values on exactly one rank, and an undefined tensor on the
// others. The ranks sum them, so the replicas are identical on any mix of hardware.
void set_parameters(const Platform& platform, const Parameters& parameters,
                    const std::function<at::Tensor(const Parameter&, size_t index)>& values);

// This rank's share of a checkpoint's parameters, in memory, where a job that prunes the checkpoint cannot
// take them away.
NamedTensors read_share(const dist::Job& job, const Checkpoint& checkpoint);

// Collective. `share` is what read_share gave.
void set_parameters(const Platform& platform, const Parameters& parameters, const Checkpoint& checkpoint,
                    const NamedTensors& share);

// The same on every rank, and for any number of them.
std::string hash_parameters(const Parameters& parameters);

}  // namespace upcast
