// One maker of cases per operation. The defaults are small, and have the sizes that fast paths take.
#pragma once

#include "kernels/checks/case.h"

namespace upcast::kernels::checks {

// What is mixed into ordinary input values.
enum class Values {
  ordinary,
  extreme,  // finite, but far outside fp16's range in both directions
  non_finite,
};

struct Storage {
  Encoding encoding = Encoding::plain;
  at::ScalarType dtype = at::kBFloat16;  // plain, scaled. int4: of the scales
  int64_t block_rows = 0;
  int64_t block_cols = 0;
  bool nested = false;
  bool transposed = false;
};

inline constexpr Storage kMxfp4{.encoding = Encoding::mxfp4, .block_rows = 1, .block_cols = 32};
inline constexpr Storage kNvfp4{.encoding = Encoding::nvfp4, .block_rows = 1, .block_cols = 16};
inline constexpr Storage kInt4{.encoding = Encoding::int4, .block_rows = 1, .block_cols = 32};

struct MatrixSetup {
  Storage storage;
  int64_t rows = 48;
  int64_t cols = 192;
  at::ScalarType out = at::kFloat;
  Values values = Values::ordinary;
  bool delta = true;  // this and the next: widen_add_round only
  bool stochastic = false;
};
Case widen_case(const MatrixSetup& setup);
Case widen_add_round_case(const MatrixSetup& setup);

struct ProductSetup {
  Compute compute = Compute::fp32;
  Direction direction = Direction::forward;
  std::vector<Storage> storages{{}};  // the parts take them in turn
  int64_t tokens = 21;
  int64_t in = 128;
  std::vector<int64_t> outs{64, 32};
  std::vector<int64_t> counts;  // makes it a layer of experts with so many rows each, and replaces `tokens`
  int64_t padding = 0;          // between the rows of x
  Values values = Values::ordinary;
  bool extra = false;    // an ExtraDepth; not with experts
  bool by_rows = false;  // the first token has one of its own
};
Case product_case(const ProductSetup& setup);

// Forward and backward, with the weights in one buffer.
struct LinearSetup {
  Compute compute = Compute::bf16;
  std::vector<Storage> storages{{}};
  int64_t tokens = 21;
  int64_t in = 128;
  std::vector<int64_t> outs{64, 32};
  std::vector<int64_t> ranks{16, 8};  // of each part's LoRA, or 0. Experts have at most one, over all parts
  std::vector<int64_t> counts;        // as in ProductSetup
  int64_t spare = 64;                 // beside the activations, and the weights if they are used in place
  bool dropout = false;
  bool bias = false;
  bool transposed_factors = false;
  bool trained = false;  // the experts' weights get a gradient
};
Case linear_case(const LinearSetup& setup);

struct DenseSetup {
  int64_t m = 21;
  int64_t k = 64;
  int64_t n = 16;
  at::ScalarType dtype = at::kFloat;
  at::ScalarType out = at::kFloat;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
  int64_t padding = 0;  // on both sides of every stored row
};
Case dense_case(const DenseSetup& setup);

struct RowsSetup {
  at::ScalarType dtype = at::kFloat;
  int64_t tokens = 5;
  int64_t width = 192;
  Values values = Values::ordinary;
};

struct NormSetup {
  RowsSetup rows;  // its dtype is that of the output and the branch
  at::ScalarType x = at::kFloat;
  bool centered = false;                // and with a bias
  bool residual = true;                 // a branch in forward, and d_sum in backward
  at::ScalarType weights = at::kFloat;  // any other also has a gain offset
};
Case norm_case(const NormSetup& setup);

struct RopeSetup {
  RowsSetup rows{.width = 64};
  int64_t heads = 3;
  int64_t pairs = 32;
  bool gain = false;
  bool in_place = false;
};
Case rope_case(const RopeSetup& setup);
// Queries and keys with gains of their own, and values that are only copied.
Case rotate_heads_case(const RopeSetup& setup);

struct RoutingSetup {
  RowsSetup rows;
  int64_t experts = 6;
  int64_t chosen = 2;
  bool sigmoid = false;  // and with a bias
  bool renormalise = true;
  int64_t groups = 1;
  int64_t kept_groups = 1;
  bool scaled = false;  // as a whole, and by expert
};
Case routing_case(const RoutingSetup& setup);

// The lookup in a table, and the fold of its slices.
struct HeadSetup {
  RowsSetup rows;
  at::ScalarType table = at::kBFloat16;
  int64_t slices = 3;
  float softcap = 0;
  bool gradient = true;
};
Case head_case(const HeadSetup& setup);

Case activation_case(const RowsSetup& rows, Activation function, bool gated);
// `rows.width` is that of a head.
Case gate_case(const RowsSetup& rows, int64_t heads, Activation function);
Case softmax_case(const RowsSetup& rows, float softcap);
Case dropout_case(const RowsSetup& rows, float probability);
Case sum_of_squares_case(int64_t count, Values values);
Case adamw_case(int64_t count, bool eight_bit, int64_t step);

struct AttentionSetup {
  at::ScalarType operands = at::kFloat;
  std::vector<int64_t> lengths{5, 1, 37};
  std::vector<int64_t> key_lengths;  // makes it cross-attention or, if causal, gives it earlier keys
  int64_t heads = 4;
  int64_t kv_heads = 2;
  int64_t head_dim = 64;
  bool causal = true;
  int64_t window = 0;
  float softcap = 0;
  bool bias = false;
  bool sinks = false;
  int64_t spare = 0;
  Values values = Values::ordinary;
};
Case attention_case(const AttentionSetup& setup);

struct ConvolutionSetup {
  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> lengths{5, 1, 2, 9};
  int64_t channels = 72;
  int64_t taps = 4;
  bool bias = false;
};
Case convolution_case(const ConvolutionSetup& setup);

struct RecurrenceSetup {
  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> lengths{5, 1, 150};
  int64_t key_heads = 1;
  int64_t heads = 2;
  int64_t key_dim = 16;
  int64_t value_dim = 16;
  bool delta = true;
  // Ordinary decays reach from remembering everything to forgetting in a few tokens. Extreme ones also forget
  // at once, and come with keys that are nearly alike.
  Values values = Values::ordinary;
};
Case recurrence_case(const RecurrenceSetup& setup);

}  // namespace upcast::kernels::checks
