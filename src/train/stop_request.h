// The ways to ask a run to checkpoint and stop: SIGUSR1, SIGTERM, SIGINT, a STOP file, and the time limit.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "src/config/config.h"

namespace upcast {

// From this call on, those signals ask for a stop instead of ending the process. It also starts the clock of
// train.time_limit, so it is the first thing that `train` and `merge` do.
void catch_stop_signals();

// Why this rank wants to stop, if it does. Only the rank that watches the output looks for the file.
std::optional<std::string> stop_reason(const Config& config, bool watches_output, bool watches_time = true);

// So that the same command goes on.
void remove_stop_file(const Config& config);

}  // namespace upcast
