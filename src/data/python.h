// Runs the Python package upcast.data.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "src/support/error.h"
#include "src/support/json.h"

namespace upcast {

// Of the package's source. It is part of every name in the cache.
std::string python_package_hash();

// One interpreter, started by the first request, so that what it has imported serves the next. It is
// $UPCAST_PYTHON, or else the one that the build or installation names in share/upcast/interpreter.
class Python {
 public:
  // `time_limit` is train.time_limit, if it applies.
  explicit Python(std::optional<std::chrono::milliseconds> time_limit = std::nullopt);
  ~Python();

  // Returns the result. What the package holds against the user's files is an InputError, a stop signal or
  // the time limit a StoppedError, and any other failure a SystemError.
  Json run(const Json& request);

 private:
  class Child;
  std::optional<std::chrono::milliseconds> time_limit_;
  std::unique_ptr<Child> child_;
};

}  // namespace upcast
