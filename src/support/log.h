// Messages for the user. They go to stderr, a whole line at a time, and may come from any thread.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace upcast {

// Called once at start-up, so that a job speaks once: every rank but 0 is silent from then on.
void set_log_rank(int rank);
bool log_enabled();

void log_line(std::string_view prefix, std::string_view text);

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  log_line("", fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  log_line("warning: ", fmt::format(format, std::forward<Args>(args)...));
}

// "512 B", "1.5 MiB".
std::string human_bytes(int64_t bytes);

}  // namespace upcast
