// What `upcast plan` adds for adapter.type=full.
#pragma once

#include "src/run/cohort.h"

namespace upcast {

// Prints whether the run fits under each way to save memory, and the size of model at which each stops
// fitting.
void print_limits_of_full(const Candidate& run);

}  // namespace upcast
