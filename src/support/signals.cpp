#include "src/support/signals.h"

#include <atomic>
#include <csignal>

#include "src/support/error.h"

namespace upcast {
namespace {

std::atomic<int> caught_signal = 0;
std::chrono::steady_clock::time_point process_start;

extern "C" void on_stop_signal(int signal) {
  caught_signal = signal;
}

}  // namespace

void catch_stop_signals() {
  process_start = std::chrono::steady_clock::now();
  struct sigaction action = {};
  action.sa_handler = on_stop_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGUSR1, SIGTERM, SIGINT}) sigaction(signal, &action, nullptr);
}

std::optional<std::string> caught_stop_signal() {
  const int signal = caught_signal;
  if (signal == 0) return std::nullopt;
  return signal == SIGUSR1 ? "SIGUSR1" : signal == SIGTERM ? "SIGTERM" : "SIGINT";
}

void obey_stop_signal() {
  if (const auto signal = caught_stop_signal())
    throw StoppedError("{} stopped the job while it fetched or prepared its files. Run it again.", *signal);
}

std::chrono::steady_clock::duration time_running() {
  return std::chrono::steady_clock::now() - process_start;
}

}  // namespace upcast
