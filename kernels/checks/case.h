// Comparisons of a table of kernels, on any device, with the reference on the CPU.
#pragma once

#include <functional>
#include <string>

#include "kernels/kernels.h"

namespace upcast::kernels::checks {

struct Case {
  // The entry of the table that `run` calls. "norm", "rope", "activation" and "attention" stand for both
  // their forward and their backward.
  std::string operation;
  std::string name;
  // Returns what differs, or nothing. The inputs are the same on every call.
  std::function<std::string(const Kernels&, at::Device)> run;
  std::optional<Compute> compute;  // set if the case needs hardware for that kind of product
};

}  // namespace upcast::kernels::checks
