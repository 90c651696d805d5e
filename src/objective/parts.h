// From the readout's rows to the examples of a micro-batch.
#pragma once

#include "src/objective/objective.h"

namespace upcast {

// Where each part of each example lies among the readout's rows.
struct Parts {
  static constexpr int64_t kCount = 3;  // as in PackedExample::rows

  Parts(const MicroBatch& batch, at::Device device);

  // fp64 [parts, examples]. Unlike index_add, this adds in a fixed order on a GPU.
  at::Tensor sums(const at::Tensor& rows) const;

  at::Tensor offsets;
  at::Tensor of_row;
};

// Writes the examples' rows of WholeBatch::notes. `values` has a row, or one value, for each example.
void write_notes(const MicroBatch& batch, const at::Tensor& values, const at::Tensor& notes);

}  // namespace upcast
