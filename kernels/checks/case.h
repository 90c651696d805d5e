// Comparisons of a backend, on any device, with the reference on the CPU.
#pragma once

#include <functional>
#include <string>

#include "kernels/kernels.h"

namespace upcast::kernels::checks {

struct Case {
  // The operation that `compare` calls. Most stand for a forward and its backward, and "routing" and "head"
  // for all the entries of their headers.
  std::string operation;
  std::string name;
  std::function<std::string(const Kernels&, Context&, at::Device)> compare;
  std::optional<Compute> compute;  // set if the case needs hardware for that kind of product

  // Returns what differs, or nothing. The inputs are the same on every call.
  std::string run(const Kernels& kernels, at::Device device, Context context = {}) const {
    return compare(kernels, context, device);
  }
};

}  // namespace upcast::kernels::checks
