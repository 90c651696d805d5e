// What each of our kernels reads, writes and multiplies, for the ledger. A kernel without an entry does not
// compile for the simulator.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/cuda/activation_args.h"
#include "kernels/cuda/convolution_args.h"
#include "kernels/cuda/cross_entropy_args.h"
#include "kernels/cuda/dropout_args.h"
#include "kernels/cuda/head_args.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/matrix_args.h"
#include "kernels/cuda/norm_args.h"
#include "kernels/cuda/optimizer_args.h"
#include "kernels/cuda/product_args.h"
#include "kernels/cuda/quantise_args.h"
#include "kernels/cuda/rope_args.h"
#include "kernels/cuda/routing_args.h"
#include "kernels/cuda/scaling_args.h"
#include "tests/unit/cuda/simulator/ledger.h"

namespace upcast::kernels::cuda {

using simt::Cost;

// Of one value; 0 for an absent array.
inline double bytes_of(Array array) {
  if (array.data == nullptr) return 0;
  return array.type == Type::fp32 ? 4 : array.type == Type::bf16 || array.type == Type::fp16 ? 2 : 1;
}

inline double bytes_of(const float* values) {
  return values == nullptr ? 0 : 4;
}

inline double bytes_of(Rows rows) {
  return bytes_of(rows.values);
}

inline double values_in(const Source& source) {
  return static_cast<double>(source.rows) * static_cast<double>(source.cols);
}

inline double bytes_in(const Source& source) {
  const double scale =
      source.scale_codes != nullptr ? 1 : bytes_of(source.scales) + bytes_of(source.group_scales);
  const int64_t block = std::max<int64_t>(source.block_rows, 1) * std::max<int64_t>(source.block_cols, 1);
  return values_in(source) * ((source.codes != nullptr ? 0.5 : bytes_of(source.values)) + scale / block);
}

inline Cost cost_of(const WidenArgs& args) {
  return {"widen", bytes_in(args.source) + values_in(args.source) * bytes_of(args.out)};
}

inline Cost cost_of(const MergeArgs& args) {
  return {"widen_add_round",
          bytes_in(args.source) + values_in(args.source) * (bytes_of(args.delta) + bytes_of(args.out))};
}

inline Cost cost_of(const QuantiseTilesArgs& args) {
  return {"quantise", (bytes_of(args.values) + 1) * args.rows * args.cols};
}

inline Cost cost_of(const QuantiseNf4Args& args) {
  return {"quantise", (bytes_of(args.values) + 0.5 + 4.0 / args.block) * args.size};
}

inline Cost cost_of(const MeanScaleArgs& args) {
  return {"quantise", 4.0 * args.size};
}

inline Cost cost_of(const NestScalesArgs& args) {
  return {"quantise", 5.0 * args.size};
}

inline Cost cost_of(const QuantiseRowsArgs& args) {
  return {"quantise_rows",
          bytes_in(args.source) + values_in(args.source) * (args.scaling == RowScaling::fp8 ? 1 : 2)};
}

inline Cost cost_of(const ColumnMaxArgs& args) {
  return {"column_max", bytes_in(args.source)};
}

inline Cost cost_of(const QuantiseColumnsArgs& args) {
  return {"quantise_columns", bytes_in(args.source) + values_in(args.source)};
}

inline Cost cost_of(const ScaleRowsArgs& args) {
  return {"scale_rows", 8.0 * args.rows * args.cols};
}

inline Cost cost_of(const ExampleMaxArgs& args) {
  return {"example_max", bytes_of(args.source.values) * args.source.rows * args.source.cols};
}

inline Cost cost_of(const ConvertRowsArgs& args) {
  return {"convert_rows",
          (bytes_of(args.source.values) + bytes_of(args.out)) * args.source.rows * args.source.cols};
}

inline Cost cost_of(const NormForwardArgs& args) {
  const double each = bytes_of(args.x) + bytes_of(args.branch) + bytes_of(args.sum) + bytes_of(args.out);
  return {"norm", each * args.tokens * args.width};
}

inline Cost cost_of(const NormBackwardArgs& args) {
  const double each =
      bytes_of(args.d_out) + bytes_of(args.d_sum) + bytes_of(args.sum) + 4 + bytes_of(args.rounded);
  return {"norm", each * args.tokens * args.width};
}

inline Cost cost_of(const RopeArgs& args) {
  Cost cost{"rope"};
  for (int i = 0; i < args.count; ++i) {
    const RopeHeads& set = args.sets[i];
    const double each = bytes_of(set.in) + bytes_of(set.x) + bytes_of(set.out);
    cost.bytes += (each * set.heads * set.head_dim + 8.0 * set.pairs) * set.tokens;
  }
  return cost;
}

inline Cost cost_of(const GateArgs& args) {
  double each = 0;
  for (const HeadsOf& heads : {args.gate, args.x, args.d_out, args.out, args.d_x})
    each += bytes_of(heads.tokens);
  return {"activation", each * args.tokens * args.heads * args.width};
}

inline Cost cost_of(const ClampedSwigluArgs& args) {
  return {"activation", bytes_of(args.x) * (bytes_of(args.d_out) > 0 ? 5 : 3) * args.tokens * args.width};
}

inline Cost cost_of(const ConvolutionArgs& args) {
  return {"convolve", 2 * bytes_of(args.x) * args.tokens * args.width};
}

inline Cost cost_of(const ExpertBiasArgs& args) {
  return {"expert_bias", 2 * bytes_of(args.values) * args.rows * args.width};
}

inline Cost cost_of(const DropoutArgs& args) {
  return {"dropout",
          bytes_of(args.narrow) * (args.count + (args.adds_back ? 2 : 1)) * args.tokens * args.width};
}

inline double values_in(const LowRankPair& pair) {
  return static_cast<double>(pair.rank * (pair.out + pair.in * pair.copies));
}

inline Cost cost_of(const StackArgs& args) {
  double bytes = 2 * values_in(args.factors) * bytes_of(args.factors.all_a.values);
  for (int i = 0; i < args.count; ++i) {
    bytes +=
        bytes_in(args.parts[i].source) + values_in(args.parts[i].source) * bytes_of(args.parts[i].out.values);
  }
  return {args.count > 0 ? "widen" : "place_factors", bytes * args.experts};
}

inline Cost cost_of(const CollectArgs& args) {
  return {"collect_gradients", 12 * values_in(args.gradients)};
}

inline Cost cost_of(const GroupedArgs& args) {
  const auto [height, depth, width] =
      std::array<double, 3>{1.0 * args.height, 1.0 * args.depth, 1.0 * args.width};
  const double operands = height * depth + depth * width * (args.sums_rows ? 1 : args.experts);
  const double results = height * width * (args.sums_rows ? args.experts : 1) * (args.accumulate ? 2 : 1);
  return {args.tensor_cores ? "grouped_product" : "grouped_product on CUDA cores",
          operands * bytes_of(args.a.values) + results * bytes_of(args.out.values),
          2 * height * depth * width, args.tensor_cores ? "16-bit" : "fp32"};
}

inline Cost cost_of(const QuantiseBlocksArgs& args) {
  return {"quantise_blocks", (bytes_of(args.source) + 1 + 4.0 / kScaleBlock) * args.rows * args.cols};
}

inline Cost cost_of(const StackBlocksArgs& args) {
  return {"stack_blocks", 2.0 * kScaleBlock * kScaleBlock * args.down * args.across};
}

inline Cost cost_of(const ChooseArgs& args) {
  return {"route", 8.0 * args.slots.tokens * (args.slots.experts + args.slots.chosen)};
}

inline Cost cost_of(const SortSlotsArgs& args) {
  return {"route", 8.0 * args.slots.tokens * args.slots.chosen};
}

inline Cost cost_of(const DispatchArgs& args) {
  return {"dispatch", bytes_of(args.x) * (1 + args.slots.chosen) * args.slots.tokens * args.width};
}

inline Cost cost_of(const CombineArgs& args) {
  const double each = bytes_of(args.rows) * (1 + args.slots.chosen) + bytes_of(args.addend);
  return {"combine", each * args.slots.tokens * args.width};
}

inline Cost cost_of(const CombineBackwardArgs& args) {
  return {"combine", bytes_of(args.rows) * (1 + 2 * args.slots.chosen) * args.slots.tokens * args.width};
}

// As if every token's row were in the slice.
inline Cost cost_of(const LookUpArgs& args) {
  return {"look_up", (bytes_of(args.table.values) + 4) * args.tokens * args.table.cols};
}

inline Cost cost_of(const FoldSliceArgs& args) {
  const double sums = (args.first ? 0 : 4) + (args.losses != nullptr ? 4 + bytes_of(args.gradient) : 4);
  const double each = args.own_rows.data != nullptr ? bytes_of(args.own_rows) + sums : 0;
  return {"fold_slice", (each * args.table.cols + 36) * args.tokens};
}

inline Cost cost_of(const SoftmaxArgs& args) {
  return {"softmax_chunk", 2 * bytes_of(args.logits) * args.tokens * args.width};
}

inline Cost cost_of(const SumOfSquaresArgs& args) {
  return {"sum_of_squares", 4.0 * args.size};
}

inline Cost cost_of(const AdamArgs& args) {
  return {"adamw", (args.first.scales != nullptr ? 16.0 : 28.0) * args.size};
}

}  // namespace upcast::kernels::cuda
