// The experts' biases, which no grouped GEMM adds: one pack per thread.
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/product_args.h"

namespace upcast::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kThreads) add_expert_bias(ExpertBiasArgs args) {
  const auto [row, col, count] = locate(args.rows, args.width);
  if (count == 0) return;
  int expert = 0;  // the first whose rows end after this one
  for (int last = args.experts - 1; expert < last;) {
    const int middle = (expert + last) / 2;
    if (args.ends[middle] > row) {
      last = middle;
    } else {
      expert = middle + 1;
    }
  }
  Pack values = load(args.values, row, col, count);
  const Pack bias = load(args.biases, expert, col, count);
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] += bias[i];
  store(args.values, row, col, count, values);
}

}  // namespace

void launch(const ExpertBiasArgs& args) {
  enqueue("add_expert_bias", add_expert_bias, blocks_for(args.rows, args.width), kThreads, args);
}

}  // namespace upcast::kernels::cuda
