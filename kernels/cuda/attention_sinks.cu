// Sinks around any fused attention kernel: one pack of the output per thread.
#include "kernels/cuda/attention_args.h"
#include "kernels/cuda/decode.cuh"

namespace upcast::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kThreads) add_sinks(SinkArgs args) {
  const auto [row, col, count] = locate(args.tokens * args.heads, args.head_dim);
  if (count == 0) return;
  const int64_t token = row / args.heads;
  const int64_t head = row - token * args.heads;
  const int64_t of_query = token * args.token_stride + head * args.head_stride;
  const float before = args.log_sums[of_query];
  const float sink = args.sinks[head];
  const float after = fmaxf(before, sink) + log1pf(expf(-fabsf(before - sink)));
  if (col == 0) args.new_log_sums[of_query] = after;

  const float shrink = expf(before - after);
  const int64_t index = token * args.out.stride + head * args.head_dim + col;
  Pack values = load_wide(args.out.values, index, count);
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] *= shrink;
  store_wide(args.out.values, index, count, values);
}

}  // namespace

void launch(const SinkArgs& args) {
  enqueue("add_sinks", add_sinks, blocks_for(args.tokens * args.heads, args.head_dim), kThreads, args);
}

}  // namespace upcast::kernels::cuda
