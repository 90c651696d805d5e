#include "src/support/log.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "src/support/printable.h"
#include "src/support/warnings.h"

namespace upcast {
namespace {

std::atomic<bool> enabled = true;
std::mutex status_mutex;
std::string status;
std::string current_label;  // under status_mutex too

std::string line_start() {
  return current_label.empty() ? "" : fmt::format("[{}] ", current_label);
}

// The cursor rests at the start of the status line, so that output from elsewhere overwrites it.
void write_above_status(std::string_view lines, std::string_view next_status) {
  const std::string text = fmt::format("{}{}{}{}", status.empty() ? "" : "\x1b[K", lines, next_status,
                                       next_status.empty() ? "" : "\r");
  std::fwrite(text.data(), 1, text.size(), stderr);
}

int columns_of(int descriptor) {
  winsize size{};
  if (ioctl(descriptor, TIOCGWINSZ, &size) != 0) return 0;
  return size.ws_col > 0 ? size.ws_col : 80;
}

// mpirun hands its ranks a pipe and copies what arrives to its own stderr, so only whoever starts it can tell
// whether that is a terminal. launch/cluster does.
int launcher_columns() {
  const char* text = std::getenv("UPCAST_TERMINAL_COLUMNS");
  int columns = 0;
  if (text) std::from_chars(text, text + std::strlen(text), columns);
  return std::max(columns, 0);
}

}  // namespace

void set_log_rank(int rank) {
  enabled = rank == 0;
}

void set_log_label(std::string_view label) {
  const std::lock_guard lock(status_mutex);
  current_label = label;
}

void log_line(std::string_view prefix, std::string_view text) {
  if (!enabled) return;
  const std::lock_guard lock(status_mutex);
  if (prefix == "warning: ") keep_warning(current_label, text);
  write_above_status(printable(fmt::format("{}{}{}\n", prefix, line_start(), text)), status);
}

int terminal_columns() {
  const char* kind = std::getenv("TERM");
  if (kind && std::string_view(kind) == "dumb") return 0;
  return isatty(STDERR_FILENO) ? columns_of(STDERR_FILENO) : launcher_columns();
}

void show_status(std::string_view text) {
  const int columns = enabled ? terminal_columns() : 0;
  if (columns == 0) return;
  const std::lock_guard lock(status_mutex);
  std::string line = printable_line(text.empty() ? "" : line_start() + std::string(text));
  line = line.substr(0, columns - 1);  // a line that wraps cannot be erased
  write_above_status("", line);
  status = std::move(line);
}

std::string human_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return fmt::format("{:.1f} {}", amount, kUnits[unit]);
}

}  // namespace upcast
