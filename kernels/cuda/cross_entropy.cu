// The softmax numerators and log-sum-exp terms of a chunk of logits, in place, one block per token.
#include "kernels/cuda/cross_entropy_args.h"
#include "kernels/cuda/device.cuh"

namespace upcast::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kRowThreads) softmax_chunk(SoftmaxArgs args) {
  const int64_t row = blockIdx.x * args.logits.stride;
  const int64_t target = args.targets[blockIdx.x];
  float* result = args.result + 3 * int64_t{blockIdx.x};
  const bool capped = args.softcap > 0;
  const auto cap = [&](float logit) { return capped ? args.softcap * tanhf(logit / args.softcap) : logit; };

  // Rows of an odd length may start inside a pack. A short first one aligns all the others.
  const int64_t skew = row % kPack;
  const auto for_packs = [&](auto visit) {
    for_row_packs(skew + args.width, [&](int64_t start, int count) {
      if (start == 0) return visit(int64_t{0}, count - static_cast<int>(skew));
      visit(start - skew, count);
    });
  };

  float largest = -INFINITY;
  for_packs([&](int64_t col, int count) {
    const Pack logits = load(args.logits.values, row + col, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) largest = i < count ? Max{}(largest, logits[i]) : largest;
  });
  largest = reduce_block(largest, Max{}, -INFINITY);
  const float top = cap(largest);

  float sum = 0;
  for_packs([&](int64_t col, int count) {
    Pack values = load(args.logits.values, row + col, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float z = cap(values[i]);
      const bool is_target = i < count && col + i == target;
      if (is_target) result[2] = z;
      const float weight = i < count && !is_target ? expf(z - top) : 0.0F;
      sum += weight;
      values[i] = capped ? weight * (1.0F - (z / args.softcap) * (z / args.softcap)) : weight;
    }
    store(args.logits.values, row + col, count, values);
  });
  sum = reduce_block(sum, Add{}, 0.0F);

  if (threadIdx.x == 0) {
    result[0] = top;
    result[1] = sum + largest * 0.0F;  // NaN for a logit that the cap or the target's zero would hide
    if (target < 0 || target >= args.width) result[2] = 0;
  }
}

}  // namespace

void launch(const SoftmaxArgs& args) {
  enqueue("softmax_chunk", softmax_chunk, args.tokens, threads_for_row(args.width), args);
}

}  // namespace upcast::kernels::cuda
