// Trains a sweep. Each member is an ordinary run with its own loop, in a fiber. Whenever all of them wait for
// a walk, one walk serves them all.
#pragma once

#include "dist/job.h"
#include "src/config/config.h"

namespace upcast {

// Collective. A member that meets a NaN, diverges or has its merge refused ends alone, and the others go on.
// It ends by comparing them, and then throws for such members, unless the sweep was stopped. Returns the exit
// status.
int train_sweep(dist::Job& job, const Config& config);

}  // namespace upcast
