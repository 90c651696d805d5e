// Activations and gates: one pack per thread.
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

template <Activation kFunction>
__device__ __forceinline__ Point evaluate(float x) {
  if constexpr (kFunction == Activation::silu) {
    const float s = sigmoid(x);
    return {x * s, s * (1.0F + x * (1.0F - s))};
  } else if constexpr (kFunction == Activation::gelu) {
    constexpr float kRootHalf = 0.70710678F;
    constexpr float kPeak = 0.39894228F;  // of the normal density
    const float below = 0.5F * (1.0F + erff(x * kRootHalf));
    return {x * below, below + x * kPeak * __expf(-0.5F * x * x)};
  } else if constexpr (kFunction == Activation::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2 u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
    constexpr float kTwice = 1.59576912F;
    constexpr float kCubic = 0.044715F;
    const float s = sigmoid(kTwice * x * (1.0F + kCubic * x * x));
    return {x * s, s + x * s * (1.0F - s) * kTwice * (1.0F + 3.0F * kCubic * x * x)};
  } else if constexpr (kFunction == Activation::sigmoid) {
    const float s = sigmoid(x);
    return {s, s * (1.0F - s)};
  } else if constexpr (kFunction == Activation::identity) {
    return {x, 1.0F};
  } else {
    const float positive = x <= 0.0F ? 0.0F : x;  // a NaN passes through
    if (kFunction == Activation::relu_squared) return {positive * positive, 2.0F * positive};
    return {positive, x <= 0.0F ? 0.0F : 1.0F};
  }
}

__device__ __forceinline__ bool is_there(const HeadsOf& heads) {
  return heads.tokens.values.data != nullptr;
}

template <Activation kFunction, bool kBackward>
__global__ void __launch_bounds__(kThreads) gate(GateArgs args) {
  const Place place = locate(args.tokens * args.heads, args.width);
  if (place.count == 0) return;
  const int64_t token = args.heads == 1 ? place.row : place.row / args.heads;
  const int64_t head = place.row - token * args.heads;
  const auto get = [&](const HeadsOf& from) {
    return load(from.tokens, token, head * from.head_stride + place.col, place.count);
  };
  const auto set = [&](const HeadsOf& to, const Pack& values) {
    store(to.tokens, token, head * to.head_stride + place.col, place.count, values);
  };

  const bool gated = is_there(args.x);
  Pack values = get(args.gate);
  Pack x = gated ? get(args.x) : Pack{};
  const Pack d_out = kBackward ? get(args.d_out) : Pack{};
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const Point point = evaluate<kFunction>(values[i]);
    const float factor = gated ? x[i] : 1.0F;
    values[i] = kBackward ? d_out[i] * factor * point.slope : point.value * factor;
    x[i] = d_out[i] * point.value;
  }
  set(args.out, values);
  if (kBackward && gated) set(args.d_x, x);
}

// A thread has a pack of the result, and so two of the input. The comparisons let a NaN through.
__global__ void __launch_bounds__(kThreads) clamped_swiglu(ClampedSwigluArgs args) {
  const auto [row, col, count] = locate(args.tokens, args.width);
  if (count == 0) return;
  const bool backward = args.d_out.values.data != nullptr;
  const Pack d_out = backward ? load(args.d_out, row, col, count) : Pack{};
  Pack out{};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t first = 2 * col + half * kPack;
    const int size = pack_size(first, 2 * args.width);
    if (size == 0) continue;
    Pack pairs = load(args.x, row, first, size);
#pragma unroll
    for (int i = 0; i < kPack; i += 2) {
      const int own = (half * kPack + i) / 2;
      const bool gate_is_cut = pairs[i] > kSwigluLimit;
      const bool up_is_cut = fabsf(pairs[i + 1]) > kSwigluLimit;
      const Point silu = evaluate<Activation::silu>((gate_is_cut ? kSwigluLimit : pairs[i]) * kSwigluSlope);
      const float opening = silu.value * (1 / kSwigluSlope);
      const float up = (up_is_cut ? copysignf(kSwigluLimit, pairs[i + 1]) : pairs[i + 1]) + 1.0F;
      out[own] = opening * up;
      pairs[i] = gate_is_cut ? 0.0F : d_out[own] * up * silu.slope;
      pairs[i + 1] = up_is_cut ? 0.0F : d_out[own] * opening;
    }
    if (backward) store(args.out, row, first, size, pairs);
  }
  if (!backward) store(args.out, row, col, count, out);
}

template <Activation kFunction>
void launch_gate(const GateArgs& args) {
  enqueue("activation",
          args.d_out.tokens.values.data != nullptr ? gate<kFunction, true> : gate<kFunction, false>,
          blocks_for(args.tokens * args.heads, args.width), kThreads, args);
}

}  // namespace

void launch(const GateArgs& args) {
  switch (args.function) {
    case Activation::silu:
      return launch_gate<Activation::silu>(args);
    case Activation::gelu:
      return launch_gate<Activation::gelu>(args);
    case Activation::gelu_tanh:
      return launch_gate<Activation::gelu_tanh>(args);
    case Activation::relu:
      return launch_gate<Activation::relu>(args);
    case Activation::relu_squared:
      return launch_gate<Activation::relu_squared>(args);
    case Activation::sigmoid:
      return launch_gate<Activation::sigmoid>(args);
    case Activation::identity:
      return launch_gate<Activation::identity>(args);
    case Activation::clamped_swiglu:
      throw std::logic_error("clamped_swiglu has a kernel of its own");
  }
}

void launch(const ClampedSwigluArgs& args) {
  enqueue("activation", clamped_swiglu, blocks_for(args.tokens, args.width), kThreads, args);
}

}  // namespace upcast::kernels::cuda
