#include "src/support/log.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <mutex>

#include "src/support/printable.h"

namespace upcast {
namespace {

std::atomic<bool> enabled = true;
std::mutex status_mutex;
std::string status;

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

// mpirun hands its ranks a pipe, and copies what arrives to its own stderr.
int launcher_columns() {
  namespace fs = std::filesystem;
  const fs::path parent = fmt::format("/proc/{}", getppid());
  std::error_code ignored;
  const std::string program = fs::read_symlink(parent / "exe", ignored).filename();
  if (!program.starts_with("mpi") && program != "orterun" && !program.starts_with("prte")) return 0;
  const std::string stream = fs::read_symlink(parent / "fd/2", ignored);
  if (!stream.starts_with("/dev/pts/") && !stream.starts_with("/dev/tty")) return 0;
  const int descriptor = open(stream.c_str(), O_WRONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return 0;
  const int columns = columns_of(descriptor);
  close(descriptor);
  return columns;
}

}  // namespace

void set_log_rank(int rank) {
  enabled = rank == 0;
}

void log_line(std::string_view prefix, std::string_view text) {
  if (!enabled) return;
  const std::lock_guard lock(status_mutex);
  write_above_status(printable(fmt::format("{}{}\n", prefix, text)), status);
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
  std::string line = printable_line(text).substr(0, columns - 1);  // a line that wraps cannot be erased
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
