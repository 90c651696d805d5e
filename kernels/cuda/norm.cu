// RMSNorm and LayerNorm, one block per token. Later passes find the row in the cache.
#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/norm_args.h"

namespace upcast::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kRowThreads) norm_forward(NormForwardArgs args) {
  const int64_t row = blockIdx.x * args.width;
  const auto width = static_cast<float>(args.width);
  const bool has_branch = args.branch.data != nullptr;
  const Array sum = has_branch ? Array{args.sum, Type::fp32} : args.x;

  float total = 0;  // of the values if centered, else of their squares
  for_row_packs(args.width, [&](int64_t col, int count) {
    Pack x = load(args.x, row + col, count);
    if (has_branch) {
      const Pack branch = load(args.branch, row + col, count);
#pragma unroll
      for (int i = 0; i < kPack; ++i) x[i] += branch[i];
      store(args.sum, row + col, count, x);
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) total += args.centered ? x[i] : x[i] * x[i];
  });
  total = reduce_block(total, Add{}, 0.0F);

  // The variance gets a pass of its own: E[x^2] - E[x]^2 cancels when the mean is large.
  const float mean = args.centered ? total / width : 0.0F;
  if (args.centered) {
    total = 0;
    for_row_packs(args.width, [&](int64_t col, int count) {
      const Pack x = load(sum, row + col, count);
#pragma unroll
      for (int i = 0; i < kPack; ++i) total += i < count ? (x[i] - mean) * (x[i] - mean) : 0.0F;
    });
    total = reduce_block(total, Add{}, 0.0F);
  }
  const float inverse = 1.0F / sqrtf(total / width + args.eps);
  if (threadIdx.x == 0) {
    args.stats[2 * int64_t{blockIdx.x}] = mean;
    args.stats[2 * int64_t{blockIdx.x} + 1] = inverse;
  }

  for_row_packs(args.width, [&](int64_t col, int count) {
    Pack x = load(sum, row + col, count);
    const Pack gain = load(args.gain, col, count);
    const Pack bias = args.bias.data != nullptr ? load_wide(args.bias, col, count) : Pack{};
#pragma unroll
    for (int i = 0; i < kPack; ++i) x[i] = (x[i] - mean) * inverse * gain[i] + bias[i];
    store(args.out, blockIdx.x, col, count, x);
  });
}

// With n the normalised row and g = d_out * gain: gradient = inverse * (g - mean(g) - n * mean(g * n)).
__global__ void __launch_bounds__(kRowThreads) norm_backward(NormBackwardArgs args) {
  const int64_t row = blockIdx.x * args.width;
  const auto width = static_cast<float>(args.width);
  const float mean = args.stats[2 * int64_t{blockIdx.x}];
  const float inverse = args.stats[2 * int64_t{blockIdx.x} + 1];

  Pack g;
  Pack n;
  const auto fetch = [&](int64_t col, int count) {
    g = load(args.d_out, blockIdx.x, col, count);
    n = load(args.sum, row + col, count);
    const Pack gain = load(args.gain, col, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      g[i] *= gain[i];
      n[i] = (n[i] - mean) * inverse;
    }
  };

  float total = 0;
  float dot = 0;
  for_row_packs(args.width, [&](int64_t col, int count) {
    fetch(col, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      total += g[i];
      dot += g[i] * n[i];
    }
  });
  const float mean_g = args.centered ? reduce_block(total, Add{}, 0.0F) / width : 0.0F;
  const float mean_dot = reduce_block(dot, Add{}, 0.0F) / width;

  for_row_packs(args.width, [&](int64_t col, int count) {
    Pack gradient = args.d_sum != nullptr ? load(args.d_sum, row + col, count) : Pack{};
    fetch(col, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) gradient[i] += inverse * (g[i] - mean_g - n[i] * mean_dot);
    store(args.gradient, row + col, count, gradient);
    if (args.rounded.values.data != nullptr) store(args.rounded, blockIdx.x, col, count, gradient);
  });
}

}  // namespace

void launch(const NormForwardArgs& args) {
  enqueue("norm_forward", norm_forward, args.tokens, threads_for_row(args.width), args);
}

void launch(const NormBackwardArgs& args) {
  enqueue("norm_backward", norm_backward, args.tokens, threads_for_row(args.width), args);
}

}  // namespace upcast::kernels::cuda
