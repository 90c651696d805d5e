// The causal convolution: one pack per thread. Neighbouring tokens' rows and the taps come from the cache.
#include "kernels/cuda/convolution_args.h"
#include "kernels/cuda/device.cuh"

namespace upcast::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kThreads) convolve(ConvolutionArgs args) {
  const auto [token, col, count] = locate(args.tokens, args.width);
  if (count == 0) return;
  Pack sum = args.bias != nullptr ? load(args.bias, col, count) : Pack{};
  for (int distance = 0; distance < args.tap_count; ++distance) {
    const int64_t later = args.backward ? token + distance : token;
    if (later >= args.tokens || args.positions[later] < distance) break;
    const Pack values = load(args.x, args.backward ? later : token - distance, col, count);
    const Pack tap = load(args.taps, (args.tap_count - 1 - distance) * args.width + col, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum[i] = fmaf(values[i], tap[i], sum[i]);
  }
  store(args.out, token, col, count, sum);
}

}  // namespace

void launch(const ConvolutionArgs& args) {
  enqueue("convolve", convolve, blocks_for(args.tokens, args.width), kThreads, args);
}

}  // namespace upcast::kernels::cuda
