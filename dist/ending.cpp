#include "dist/ending.h"

#include <fmt/format.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace upcast::dist {
namespace {

using namespace std::chrono_literals;

std::mutex leaving_mutex;
std::function<void()> leaving_action;

}  // namespace

void print_error(std::string_view message) {
  static std::atomic_flag printed;
  if (printed.test_and_set()) return;
  const std::string line = fmt::format("error: {}\n", message);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

Deadline::Deadline(std::chrono::milliseconds limit, int status, std::string message)
    : thread_([limit, status, message = std::move(message), met = met_.get_future()] {
        if (met.wait_for(limit) == std::future_status::ready) return;
        if (!message.empty()) print_error(message);
        std::_Exit(status);
      }) {}

Deadline::~Deadline() {
  met_.set_value();
  thread_.join();
}

void before_leaving(std::function<void()> action) {
  const std::lock_guard lock(leaving_mutex);
  leaving_action = std::move(action);
}

void leave(int status) {
  const Deadline deadline(8s, status);
  const std::lock_guard lock(leaving_mutex);
  std::fflush(stdout);
  if (leaving_action) leaving_action();
  std::_Exit(status);
}

}  // namespace upcast::dist
