// The kernels of kernels/quantise.h. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

// Contiguous `values` [rows, cols] to e4m3 or e5m2, with one scale per tile.
struct QuantiseTilesArgs {
  Array values;
  int64_t rows;
  int64_t cols;
  int64_t block_rows;
  int64_t block_cols;
  Array out;
  float largest_code;  // the largest finite value of out's type
  float* scales;
};
void launch(const QuantiseTilesArgs& args);

struct QuantiseNf4Args {
  Array values;
  int64_t size;
  int block;  // values per absmax: a power of two from 8 to 256
  uint8_t* codes;
  float* absmax;
  const Codebooks* codebooks;
};
void launch(const QuantiseNf4Args& args);

// The mean that adding `absmax` from first to last in fp64 gives.
struct MeanScaleArgs {
  const float* absmax;
  int64_t size;
  float* mean;
};
void launch(const MeanScaleArgs& args);

// Double quantisation: absmax - mean as 8-bit codes, with one scale in `nested` for every kBlock of them.
struct NestScalesArgs {
  static constexpr int kBlock = 256;
  const float* absmax;
  int64_t size;
  const float* mean;
  uint8_t* codes;
  float* nested;
  const Codebooks* codebooks;
};
void launch(const NestScalesArgs& args);

}  // namespace upcast::kernels::cuda
