// Dequantising a stored matrix, and the merge's rounding: one pack per thread.
#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/matrix_args.h"
#include "kernels/random.h"

namespace upcast::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kThreads) widen(WidenArgs args) {
  const auto [row, col, count] = locate(args.source.rows, args.source.cols);
  if (count == 0) return;
  store_wide(args.out, row * args.source.cols + col, count, decode(args.source, row, col, count));
}

__global__ void __launch_bounds__(kThreads) widen_add_round(MergeArgs args) {
  const auto [row, col, count] = locate(args.source.rows, args.source.cols);
  if (count == 0) return;
  const int64_t index = row * args.source.cols + col;
  Pack values = decode(args.source, row, col, count);
  if (args.delta != nullptr) {
    const Pack delta = load(args.delta, index, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] += delta[i];
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (fabsf(values[i]) > args.format.largest) values[i] = copysignf(args.format.largest, values[i]);
    if (args.stochastic) {
      values[i] = round_stochastically(values[i], args.format, random_unit(args.key, index + i));
    }
  }
  if (args.out.type == Type::e4m3) return store_as<E4m3>(args.out.data, index, count, values);
  if (args.out.type == Type::e5m2) return store_as<E5m2>(args.out.data, index, count, values);
  store_wide(args.out, index, count, values);
}

}  // namespace

void launch(const WidenArgs& args) {
  enqueue("widen", widen, blocks_for(args.source.rows, args.source.cols), kThreads, args);
}

void launch(const MergeArgs& args) {
  enqueue("widen_add_round", widen_add_round, blocks_for(args.source.rows, args.source.cols), kThreads, args);
}

}  // namespace upcast::kernels::cuda
