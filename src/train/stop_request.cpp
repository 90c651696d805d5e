#include "src/train/stop_request.h"

#include <atomic>
#include <csignal>

namespace upcast {
namespace {

std::atomic<int> caught_signal = 0;
std::chrono::steady_clock::time_point process_start;

extern "C" void on_stop_signal(int signal) {
  caught_signal = signal;
}

std::filesystem::path stop_file(const Config& config) {
  return config.output / "STOP";
}

}  // namespace

void catch_stop_signals() {
  process_start = std::chrono::steady_clock::now();
  struct sigaction action = {};
  action.sa_handler = on_stop_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGUSR1, SIGTERM, SIGINT}) sigaction(signal, &action, nullptr);
}

std::optional<std::string> stop_reason(const Config& config, bool watches_output, bool watches_time) {
  if (const int signal = caught_signal)
    return signal == SIGUSR1 ? "SIGUSR1" : signal == SIGTERM ? "SIGTERM" : "SIGINT";
  if (watches_time && config.train.time_limit &&
      std::chrono::steady_clock::now() - process_start >= *config.train.time_limit) {
    return "train.time_limit";
  }
  std::error_code unreadable;
  if (watches_output && std::filesystem::exists(stop_file(config), unreadable)) return "the STOP file";
  return std::nullopt;
}

void remove_stop_file(const Config& config) {
  std::filesystem::remove(stop_file(config));
}

}  // namespace upcast
