// The failures that have an exit status of their own. Any other exception ends the job with status 1.
#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace upcast {

enum ExitStatus : int {
  kExitFinished = 0,
  kExitFailure = 1,
  kExitBadInput = 2,
  kExitNumerical = 3,
  kExitRunAgain = 75,  // stopped early, with a checkpoint
};

template <ExitStatus Status>
class Error : public std::runtime_error {
 public:
  template <class... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// The machine failed: a full disk, a helper process that crashed.
using SystemError = Error<kExitFailure>;
// A bad config, data file, model or checkpoint. The message names what was found and the remedy.
using InputError = Error<kExitBadInput>;
// Training met a value that is not finite and cannot go on.
using NumericalError = Error<kExitNumerical>;
// A request to stop came during work that has nothing to save. The same command does that work again.
using StoppedError = Error<kExitRunAgain>;

}  // namespace upcast
