// What a case is made of: inputs that are the same on every device, and outputs with their tolerances.
#pragma once

#include <limits>

#include "kernels/checks/cases.h"

namespace upcast::kernels::checks {

// One run of a case, on the backend under test or on the reference. Tensors are made on the CPU, in fp32
// unless said otherwise, and `place` takes them to the device.
class Trial {
 public:
  Trial(const Kernels& backend, at::Device device) : kernels(backend), device_(device) {}

  at::Tensor uniform(at::IntArrayRef shape, float low = -1, float high = 1);
  at::Tensor integers(at::IntArrayRef shape, int64_t end);  // int64, in [0, end)
  at::Tensor place(const at::Tensor& values, std::optional<at::ScalarType> dtype = {}) const;

  const Kernels& kernels;
  Context context;

 private:
  at::Device device_;
  uint64_t draws_ = 0;
};

// What a tolerance is a share of.
enum class Scale { tensor, row, one };

// An element may be off by `tolerance` times the largest finite magnitude of the tensor or of its row, plus
// one unit in the last place of a 16-bit dtype, and is finite exactly if the reference's is. A tolerance of 0
// asks for equal values.
struct Output {
  std::string name;
  at::Tensor values;
  double tolerance = 0;
  Scale scale = Scale::tensor;
};

// fp32 sums in another order.
inline constexpr double kSumTolerance = 1e-5;

using Outputs = std::vector<Output>;

Case make_case(std::string operation, std::string name, std::function<Outputs(Trial&)> body,
               std::optional<Compute> compute = {});

Segments make_segments(const Trial& trial, const std::vector<int64_t>& lengths);

// `values` with one element replaced, counting through the flattened tensor.
at::Tensor with_element(at::Tensor values, int64_t index, float value);

// For the names of cases.
inline const char* word_if(bool condition, const char* word) {
  return condition ? word : "";
}
const char* suffix(Values values);

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

}  // namespace upcast::kernels::checks
