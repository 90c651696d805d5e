#include "src/train/stop_request.h"

#include "src/support/files.h"
#include "src/support/signals.h"

namespace upcast {
namespace {

std::filesystem::path stop_file(const Config& config) {
  return config.output / "STOP";
}

}  // namespace

std::optional<std::string> stop_reason(const Config& config, bool watches_output, bool watches_time) {
  if (auto signal = caught_stop_signal()) return signal;
  if (watches_time && config.train.time_limit && time_running() >= *config.train.time_limit)
    return "train.time_limit";
  if (watches_output && has_stop_file(config)) return "the STOP file";
  return std::nullopt;
}

bool has_stop_file(const Config& config) {
  std::error_code unreadable;
  return std::filesystem::exists(stop_file(config), unreadable);
}

void write_stop_file(const Config& config) {
  write_file(stop_file(config), "");
}

void remove_stop_file(const Config& config) {
  std::filesystem::remove(stop_file(config));
}

}  // namespace upcast
