// The kernels that prepare the operands of GEMMs, and the grouped GEMM. See launch.h for the conventions.
#pragma once

#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

// One matrix for each expert, with strides in elements. A dense layer has one expert.
struct Strided {
  Array values;
  int64_t expert = 0;
  int64_t row = 0;
  int64_t col = 0;
};

// A fused projection's LoRAs, or their gradients, and the same as two matrices. `all_b` is [out, rank], with
// each member's b in its own rows and ranks. `all_a` is [rank, in * copies]: the members' a matrices stacked,
// or with a copy of the input for each of them, on the diagonal.
struct LowRankPair {
  struct Member {
    Strided a;
    Strided b;
    int64_t first_rank;
    int64_t rank;
    int64_t column;
    int64_t out;
    float scale;
  };
  Member members[kMostParts];
  int count = 0;
  Strided all_a;
  Strided all_b;
  int64_t rank = 0;  // may exceed the members' total
  int64_t in = 0;
  int64_t out = 0;
  int copies = 1;
};

// Everything that a fused projection needs once a visit, in one launch: widens each part into its place, and
// writes the pair's two matrices, with zeros where no member lies and each b times its scale.
struct StackArgs {
  struct Part {
    Source source;  // the first expert's
    Strided out;    // as the source is stored
  };
  Part parts[kMostParts];
  int count = 0;
  int64_t experts = 1;
  int64_t spacing = 0;  // bytes from one expert's codes and scales to the next one's
  LowRankPair factors;
};
void launch(const StackArgs& args);

// Adds the members' blocks of the pair's two matrices to the members, b's times its scale. All are fp32.
struct CollectArgs {
  LowRankPair gradients;
};
void launch(const CollectArgs& args);

// The grouped GEMM: out (+)= alpha a b for each expert, whose rows end at ends[e]. Each matrix has a row
// stride or a column stride of 1.
// Without `sums_rows`, a [rows, depth] and out [rows, width] are cut by rows, and b has a matrix per expert.
// With it, a [height, rows] and b [rows, width] are cut along the depth, and out has a matrix per expert.
struct GroupedArgs {
  Strided a;
  Strided b;
  Strided out;  // fp32 or bf16
  const int32_t* ends;
  int experts;
  int64_t height;  // of a
  int64_t depth;
  int64_t width;
  bool sums_rows;
  float alpha;
  bool accumulate;
  bool tensor_cores;  // 16-bit operands only; a's rows must be contiguous, or with `sums_rows` its columns
                      // and b's rows
};
void launch(const GroupedArgs& args);

// Adds to each row its expert's bias. The rows are sorted by expert, and those of expert e end at ends[e].
struct ExpertBiasArgs {
  Rows values;
  Rows biases;
  const int32_t* ends;
  int experts;
  int64_t rows;
  int64_t width;
};
void launch(const ExpertBiasArgs& args);

// fp8 blocks have this many rows and columns, and activations a scale for this many values of a row.
inline constexpr int kScaleBlock = 128;

// Rounds rows of activations to e4m3 [rows, cols], with zeros beyond the source. Keeps 1 / scale for each run
// of kScaleBlock values in [cols / kScaleBlock, rows].
struct QuantiseBlocksArgs {
  Array source;
  int64_t source_stride;
  int64_t source_rows;
  int64_t source_cols;
  uint8_t* out;
  float* inverse_scales;
  int64_t rows;
  int64_t cols;  // a multiple of kScaleBlock
};
void launch(const QuantiseBlocksArgs& args);

// Stacks parts in fp8 blocks, or transposes the stack, without changing a code or a scale. `out` has `down` x
// `across` whole blocks, with zeros beyond the parts, and `scales` is [down, scale_stride].
struct StackBlocksArgs {
  Source parts[kMostParts];
  int count;
  bool transposes;
  uint8_t* out;
  float* scales;
  int64_t down;
  int64_t across;
  int64_t scale_stride;
};
void launch(const StackBlocksArgs& args);

}  // namespace upcast::kernels::cuda
