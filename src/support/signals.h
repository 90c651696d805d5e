// SIGUSR1, SIGTERM and SIGINT as requests to stop.
#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace upcast {

// From this call on, those signals ask for a stop instead of ending the process. It also starts the clock of
// train.time_limit, so it is the first thing that a command does.
void catch_stop_signals();

// The name of the signal that has come, if one has.
std::optional<std::string> caught_stop_signal();

// Throws StoppedError if a signal has come. For work that has nothing to save.
void obey_stop_signal();

// Since catch_stop_signals().
std::chrono::steady_clock::duration time_running();

}  // namespace upcast
