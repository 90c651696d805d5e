// The ways to ask a run to checkpoint and stop: SIGUSR1, SIGTERM, SIGINT, a STOP file, and the time limit.
#pragma once

#include <optional>
#include <string>

#include "src/config/config.h"

namespace upcast {

// Why this rank wants to stop, if it does. Only the rank that watches the output looks for the file.
std::optional<std::string> stop_reason(const Config& config, bool watches_output, bool watches_time = true);

bool has_stop_file(const Config& config);
void write_stop_file(const Config& config);
// Removes the STOP file, so that running the same command again resumes instead of stopping at once.
void remove_stop_file(const Config& config);

}  // namespace upcast
