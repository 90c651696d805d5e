// The feed-forward activations, gated or not: one pack per thread.
#include "kernels/cuda/activation_args.h"
#include "kernels/cuda/device.cuh"

namespace upcast::kernels::cuda {
namespace {

struct Point {
  float value;
  float slope;
};

// The hardware's quick exponential and division are within a few units in the last place here, and the exact
// ones would take longer than the memory does. A denominator that overflows gives 0.
__device__ __forceinline__ float sigmoid(float x) {
  return __fdividef(1.0F, 1.0F + __expf(-x));
}

template <Function kFunction>
__device__ __forceinline__ Point evaluate(float x) {
  if constexpr (kFunction == Function::silu) {
    const float s = sigmoid(x);
    return {x * s, s * (1.0F + x * (1.0F - s))};
  } else if constexpr (kFunction == Function::gelu) {
    constexpr float kRootHalf = 0.70710678F;
    constexpr float kPeak = 0.39894228F;  // of the normal density
    const float below = 0.5F * (1.0F + erff(x * kRootHalf));
    return {x * below, below + x * kPeak * __expf(-0.5F * x * x)};
  } else if constexpr (kFunction == Function::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2 u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
    constexpr float kTwice = 1.59576912F;
    constexpr float kCubic = 0.044715F;
    const float s = sigmoid(kTwice * x * (1.0F + kCubic * x * x));
    return {x * s, s + x * s * (1.0F - s) * kTwice * (1.0F + 3.0F * kCubic * x * x)};
  } else {
    return {x <= 0.0F ? 0.0F : x, x <= 0.0F ? 0.0F : 1.0F};  // a NaN passes through
  }
}

template <Function kFunction>
__global__ void __launch_bounds__(kThreads) activation_forward(ActivationArgs args) {
  const auto [row, col, count] = locate(args.tokens, args.width);
  if (count == 0) return;
  const int64_t index = row * args.width * (args.gated ? 2 : 1) + col;
  Pack x = load(args.x, index, count);
  const Pack up = args.gated ? load(args.x, index + args.width, count) : Pack{};
#pragma unroll
  for (int i = 0; i < kPack; ++i) x[i] = evaluate<kFunction>(x[i]).value * (args.gated ? up[i] : 1.0F);
  store(args.out, row, col, count, x);
}

template <Function kFunction>
__global__ void __launch_bounds__(kThreads) activation_backward(ActivationArgs args) {
  const auto [row, col, count] = locate(args.tokens, args.width);
  if (count == 0) return;
  const int64_t index = row * args.width * (args.gated ? 2 : 1) + col;
  const Pack d_out = load(args.d_out, row, col, count);
  const Pack x = load(args.x, index, count);
  const Pack up = args.gated ? load(args.x, index + args.width, count) : Pack{};
  Pack d_x;
  Pack d_up;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const Point point = evaluate<kFunction>(x[i]);
    d_x[i] = d_out[i] * (args.gated ? up[i] : 1.0F) * point.slope;
    d_up[i] = d_out[i] * point.value;
  }
  store(args.out, row, col, count, d_x);
  if (args.gated) store(args.out, row, args.width + col, count, d_up);
}

template <Function kFunction>
void launch_activation(const ActivationArgs& args) {
  enqueue("activation",
          args.d_out.values.data != nullptr ? activation_backward<kFunction> : activation_forward<kFunction>,
          blocks_for(args.tokens, args.width), kThreads, args);
}

}  // namespace

void launch(const ActivationArgs& args) {
  switch (args.function) {
    case Function::silu:
      return launch_activation<Function::silu>(args);
    case Function::gelu:
      return launch_activation<Function::gelu>(args);
    case Function::gelu_tanh:
      return launch_activation<Function::gelu_tanh>(args);
    case Function::relu:
      return launch_activation<Function::relu>(args);
  }
}

}  // namespace upcast::kernels::cuda
