// How a process ends when it must not wait for anyone.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <string>
#include <string_view>
#include <thread>

namespace upcast::dist {

// Writes "error: MESSAGE" to stderr in one piece. Only a process's first call prints.
void print_error(std::string_view message);

// Ends the process with `status` unless it is destroyed in time. It guards calls that can block for ever.
class Deadline {
 public:
  Deadline(std::chrono::milliseconds limit, int status, std::string message = {});
  ~Deadline();
  Deadline(const Deadline&) = delete;
  Deadline& operator=(const Deadline&) = delete;

 private:
  std::promise<void> met_;
  std::thread thread_;
};

// Sets what leave() does first: aborting NCCL. An empty function clears it.
void before_leaving(std::function<void()> action);

// Exits within seconds, from any thread, without running destructors.
[[noreturn]] void leave(int status);

}  // namespace upcast::dist
