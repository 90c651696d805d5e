// Runs the Python package upcast_data.
#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>

#include "src/support/error.h"
#include "src/support/json.h"

namespace upcast {

// The package's folder: beside the program in a build tree, under share/upcast in an installed prefix.
std::filesystem::path python_package();

// Of its source. It is part of every name in the cache.
std::string python_package_hash();

// One interpreter, started by the first request, so that what it has imported serves the next. It is
// $UPCAST_PYTHON, or else the first of: python3 beside the program, the checkout's environment, python3 on
// the PATH.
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
