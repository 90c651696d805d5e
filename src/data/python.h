// Runs the Python package upcast.data.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "src/support/error.h"
#include "src/support/json.h"

namespace upcast {

class PythonProcess;

// A hash of the package's source. It is part of the cache's keys, so a change of the
// code rebuilds the entries.
std::string python_package_hash();

// Replaces this process with Python, which calls main() of `module` with the arguments, and with this
// program's path in UPCAST_PROGRAM. Throws SystemError if it cannot.
[[noreturn]] void become_python(std::string_view module, std::span<const std::string> arguments);

// One interpreter, started by the first request, so that what it has imported serves the next. It is
// $UPCAST_PYTHON, or else the one that the build or installation names in share/upcast/interpreter.
class Python {
 public:
  // `time_limit` is train.time_limit, if it applies.
  explicit Python(std::optional<std::chrono::milliseconds> time_limit = std::nullopt);
  ~Python();

  enum class OnStop { kThrow, kFinish };

  // Returns the result. Throws InputError for a fault in the user's files, StoppedError on a stop signal or
  // at the time limit, and SystemError for any other failure.
  Json run(const Json& request, OnStop on_stop = OnStop::kThrow);
  // Sends a request whose result is not needed, without waiting. The next call throws its errors.
  void begin(const Json& request);

 private:
  Json receive(OnStop on_stop);

  bool is_waiting_ = false;
  std::optional<std::chrono::milliseconds> time_limit_;
  std::unique_ptr<PythonProcess> child_;
};

}  // namespace upcast
