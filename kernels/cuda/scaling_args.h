// The kernels that scale the operands of fp16 and fp8 GEMMs and attention. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

// out[row] = source[row] * row_scale(), in fp16 or e4m3 as `scaling` says. Keeps 1 / scale for each row.
// `out` is [out_rows, out_stride], and gets zeros beyond the source.
struct QuantiseRowsArgs {
  Source source;
  void* out;
  int64_t out_rows;
  int64_t out_stride;
  float* inverse_scales;
  RowScaling scaling;
};
void launch(const QuantiseRowsArgs& args);

// Raises largest[col] to the largest magnitude in that column. A NaN wins.
struct ColumnMaxArgs {
  Source source;
  float* largest;
};
void launch(const ColumnMaxArgs& args);

// out[col, row] = source[row, col] * row_scale(largest[col]) in e4m3. Keeps 1 / scale for each column.
struct QuantiseColumnsArgs {
  Source source;
  const float* largest;
  uint8_t* out;
  int64_t out_stride;
  float* inverse_scales;
};
void launch(const QuantiseColumnsArgs& args);

// values[row] *= scales[row]
struct ScaleRowsArgs {
  float* values;
  const float* scales;
  int64_t rows;
  int64_t cols;
};
void launch(const ScaleRowsArgs& args);

// Rows that belong to packed examples: example i has those from offsets[i] to offsets[i + 1].
struct PackedRows {
  Array values;  // fp32, bf16 or fp16
  int64_t stride;
  int64_t rows;
  int64_t cols;
  const int32_t* offsets;
  int examples;
};

// Raises largest[i] to the largest magnitude in example i. A NaN wins.
struct ExampleMaxArgs {
  PackedRows source;
  float* largest;
};
void launch(const ExampleMaxArgs& args);

// Converts rows. For each of `largest` that is set, they are multiplied by their example's fp16 row_scale()
// times `headroom`, or with `undo` divided by it.
struct ConvertRowsArgs {
  PackedRows source;
  Array out;
  int64_t out_stride;
  const float* largest[2];
  float headroom;
  bool undo;
};
void launch(const ConvertRowsArgs& args);

}  // namespace upcast::kernels::cuda
