// Dropout from counter-based random numbers: one pack per thread.
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/dropout_args.h"
#include "kernels/random.h"

namespace upcast::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kThreads) dropout(const __grid_constant__ DropoutArgs args) {
  const auto [row, col, count] = locate(args.tokens, args.width);
  if (count == 0) return;
  const float factor = 1.0F / (1.0F - args.probability);
  Pack narrow = load(args.narrow, row, col, count);
  for (int copy = 0; copy < args.count; ++copy) {
    const uint64_t key = random_bits(args.keys[copy], args.token_keys[row]);
    Pack x = args.adds_back ? load(args.copies, row, copy * args.width + col, count) : narrow;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      x[i] = random_unit(key, col + i) < args.probability ? 0.0F : x[i] * factor;
      if (args.adds_back) narrow[i] += x[i];
    }
    if (!args.adds_back) store(args.copies, row, copy * args.width + col, count, x);
  }
  if (args.adds_back) store(args.narrow, row, col, count, narrow);
}

}  // namespace

void launch(const DropoutArgs& args) {
  enqueue("dropout", dropout, blocks_for(args.tokens, args.width), kThreads, args);
}

}  // namespace upcast::kernels::cuda
