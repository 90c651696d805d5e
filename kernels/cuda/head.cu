// The embedding lookup in a slice of the table, and the head's online softmax over such slices.
#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/head_args.h"

namespace upcast::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kThreads) look_up(LookUpArgs args) {
  const auto [token, col, count] = locate(args.tokens, args.table.cols);
  if (count == 0) return;
  const int64_t row = args.ids[token] - args.first_row;
  if (row < 0 || row >= args.table.rows) return;
  store(args.out, token * args.table.cols + col, count, decode(args.table, row, col, count));
}

// One block per token. Every thread works out the token's few scalars for itself.
__global__ void __launch_bounds__(kRowThreads) fold_slice(FoldSliceArgs args) {
  const int64_t token = blockIdx.x;
  const float* own = args.own_stats + 3 * token;
  float largest = own[0];
  float others = own[1];
  float target_logit = own[2];
  float earlier = 0;
  float latest = 1;
  if (!args.first) {
    const float* before = args.stats + 3 * token;
    largest = Max{}(before[0], own[0]);
    earlier = expf(before[0] - largest);
    latest = expf(own[0] - largest);
    others = before[1] * earlier + others * latest;
    target_logit += before[2];
  }
  const bool last = args.losses != nullptr;
  const float below = largest - target_logit;
  const float total = others + expf(-below);
  __syncthreads();  // every thread has read the old statistics
  if (threadIdx.x == 0 && last) args.losses[token] = logf(total) + below;
  if (threadIdx.x == 0 && !last) {
    args.stats[3 * token] = largest;
    args.stats[3 * token + 1] = others;
    args.stats[3 * token + 2] = target_logit;
  }
  if (args.own_rows.data == nullptr) return;

  const int64_t target = args.targets[token];
  const bool here = target >= 0 && target < args.table.rows;
  const float capped = args.softcap > 0 ? target_logit / args.softcap : 0.0F;
  const float at_target = others * (1.0F - capped * capped);
  const float factor = args.scale / total;
  for_row_packs(args.table.cols, [&](int64_t col, int count) {
    const int64_t index = token * args.table.cols + col;
    Pack rows = load(args.own_rows, index, count);
    if (!args.first) {
      const Pack before = load(args.other_rows, index, count);
#pragma unroll
      for (int i = 0; i < kPack; ++i) rows[i] = before[i] * earlier + rows[i] * latest;
    }
    Pack target_row{};
    if (here) target_row = decode(args.table, target, col, count);
    if (!last) {
      store(args.other_rows, index, count, rows);
      if (here) store(args.target_row, index, count, target_row);
      return;
    }
    if (!here && !args.first) target_row = load(args.target_row, index, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) rows[i] = (rows[i] - target_row[i] * at_target) * factor;
    store(args.gradient, index, count, rows);
  });
}

}  // namespace

void launch(const LookUpArgs& args) {
  enqueue("look_up", look_up, blocks_for(args.tokens, args.table.cols), kThreads, args);
}

void launch(const FoldSliceArgs& args) {
  const int threads = threads_for_row(args.own_rows.data != nullptr ? args.table.cols : 0);
  enqueue("fold_slice", fold_slice, args.tokens, threads, args);
}

}  // namespace upcast::kernels::cuda
