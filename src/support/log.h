// Messages for the user. They go to stderr, a whole line at a time, and may come from any thread.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace upcast {

// Called at start-up, so that each message appears once per job: every rank but 0 is silent from then on.
void set_log_rank(int rank);

// Until it is cleared, every message starts with "[LABEL] ". For the members of a sweep.
void set_log_label(std::string_view label);

void log_line(std::string_view prefix, std::string_view text);

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  log_line("", fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  log_line("warning: ", fmt::format(format, std::forward<Args>(args)...));
}

// The width of the terminal that stderr reaches, directly or through mpirun. 0 if it goes to a log.
int terminal_columns();
// On a terminal, keeps `text` on the last line, below the messages. Empty text removes it.
void show_status(std::string_view text);

// "512 B", "1.5 MiB".
std::string human_bytes(int64_t bytes);

}  // namespace upcast
