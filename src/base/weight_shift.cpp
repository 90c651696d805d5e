#include "src/base/weight_shift.h"

namespace upcast {

at::Tensor WeightShift::subtracted_from(const at::Tensor& values) const {
  return WeightShift{left, right, -scale}.added_to(values);
}

at::Tensor WeightShift::added_to(const at::Tensor& values) const {
  constexpr int64_t kRows = 256;
  TORCH_CHECK(left.defined(), "the base was read before its adapter was loaded");
  const at::Tensor wide_left = left.to(values.device()).to(at::kDouble);
  const at::Tensor wide_right = right.to(values.device()).to(at::kDouble);
  at::Tensor sums = values.new_empty(values.sizes(), values.options().dtype(at::kFloat));
  for (int64_t row = 0; row < values.size(0); row += kRows) {
    const auto rows = [&](const at::Tensor& matrix) { return matrix.slice(0, row, row + kRows); };
    rows(sums).copy_(rows(values).to(at::kDouble).addmm(rows(wide_left), wide_right, 1, scale));
  }
  return sums;
}

}  // namespace upcast
