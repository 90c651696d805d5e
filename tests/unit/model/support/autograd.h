// What it takes to run Upcast's forward under LibTorch's autograd, and to compare the gradients.
#pragma once

#include "kernels/kernels.h"
#include "src/adapter/parameters.h"

namespace upcast::testing {

// The reference backend, for fp32, without the operations that overwrite what autograd has saved.
const kernels::Kernels& differentiable_kernels();

// Allocates the parameters on the CPU, and gives each random values: a factor that started at zero would hide
// the gradient of the other.
void randomise(Parameters& parameters, at::ScalarType activation_dtype = at::kFloat);
// From here on autograd records what is computed from the parameters.
void track(Parameters& parameters);

class GradientComparison {
 public:
  // Either may be undefined, for no gradient.
  void add(const std::string& name, const at::Tensor& by_backward, const at::Tensor& by_autograd);
  void add(const Parameters& tracked);
  // A line for each gradient that is off by more than fp32's rounding, or one if there is no gradient at all.
  std::vector<std::string> differences() const;

 private:
  struct Entry {
    std::string name;
    double error;
    double size;
  };
  std::vector<Entry> entries_;
};

}  // namespace upcast::testing
