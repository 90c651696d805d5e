// Rounds merged values into a storage format, and measures what that did to the delta.
#pragma once

#include <functional>
#include <string_view>

#include "src/base/codecs/packed_matrix.h"
#include "src/merge/report.h"

namespace upcast {

// Host tensors, contiguous [rows, cols].
struct RoundingTask {
  at::Tensor values;  // fp32: base + delta
  at::Tensor delta;   // fp32; may be undefined
  WeightFormat format;
  ScaleRule scale_rule;
  // The base, if its codes and blocks are those of `format`. Unbiased rounding starts from its scales, so
  // that a value which the delta hardly moves is still next to its old code.
  std::optional<kernels::Matrix> base;
  uint64_t key = 0;
  // For a plain format: the data, rounded to nearest or stochastically by the device.
  std::function<at::Tensor(const kernels::Rounding&)> round_plain;
};

struct Rounded {
  kernels::Matrix matrix;
  MergeSums sums;
  std::string_view rounding;  // as TensorReport names it
};

// Every value ends on one of its two neighbours in the format. `auto` takes the nearest unless that loses the
// delta, and otherwise rounds without bias, with error feedback.
Rounded round_merged(const RoundingTask& task, MergeRounding rounding);

}  // namespace upcast
