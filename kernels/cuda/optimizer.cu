// The gradient norm and AdamW.
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/optimizer_args.h"

namespace upcast::kernels::cuda {
namespace {

// The grid depends on the length alone, so every GPU adds in the same order.
__global__ void __launch_bounds__(kThreads) partial_squares(SumOfSquaresArgs args) {
  const int64_t step = int64_t{gridDim.x} * kThreads * kPack;
  double sum = 0;
  for (int64_t index = global_thread() * kPack; index < args.size; index += step) {
    const Pack values = load(args.values, index, pack_size(index, args.size));
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum = fma(double{values[i]}, double{values[i]}, sum);
  }
  sum = reduce_block(sum, Add{}, 0.0);
  if (threadIdx.x == 0) args.partials[blockIdx.x] = sum;
}

// Here `size` counts the partial sums.
__global__ void __launch_bounds__(kThreads) total_squares(SumOfSquaresArgs args) {
  double sum = 0;
  for (int64_t index = threadIdx.x; index < args.size; index += kThreads) sum += args.partials[index];
  sum = reduce_block(sum, Add{}, 0.0);
  if (threadIdx.x == 0) *args.result = sum;
}

__device__ __forceinline__ void update(const AdamArgs& args, int64_t index, int count, Pack& m, Pack& v) {
  const AdamCoefficients& c = args.coefficients;
  const Pack gradients = load(args.gradients, index, count);
  Pack values = load(args.values, index, count);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const float g = gradients[i] * c.gradient_factor;
    m[i] += (g - m[i]) * c.first_rate;
    v[i] = v[i] * c.beta2 + g * g * c.second_rate;
    values[i] = values[i] * c.decay - m[i] / (sqrtf(v[i]) * c.second_correction + c.eps) * c.step_size;
  }
  store(args.values, index, count, values);
}

__global__ void __launch_bounds__(kThreads) adamw(AdamArgs args) {
  const int64_t index = global_thread() * kPack;
  const int count = pack_size(index, args.size);
  if (count == 0) return;
  auto* first = static_cast<float*>(args.first.data);
  auto* second = static_cast<float*>(args.second.data);
  Pack m = load(first, index, count);
  Pack v = load(second, index, count);
  update(args, index, count, m, v);
  store(first, index, count, m);
  store(second, index, count, v);
}

// One warp holds one block of 8-bit moments.
constexpr int kCodedBlock = kWarp * kPack;
constexpr int kCodes = 256;
static_assert(kCodedBlock == AdamArgs::kBlock && kCodes == kThreads);

// In shared memory, because each lane looks up a different entry.
struct SharedCodebook {
  float values[kCodes];
  float midpoints[kCodes - 1];
};

__device__ __forceinline__ void fill(SharedCodebook& book, const float* codebook) {
  const unsigned code = threadIdx.x;
  book.values[code] = codebook[code];
  if (code < kCodes - 1) book.midpoints[code] = (codebook[code] + codebook[code + 1]) * 0.5F;
}

__device__ __forceinline__ Pack load_coded(MomentArray moment, const SharedCodebook& book, int64_t index) {
  const Raw<uint8_t> codes = read(static_cast<const uint8_t*>(moment.data) + index, kPack);
  const float scale = moment.scales[index / kCodedBlock];
  Pack values;
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] = book.values[codes.items[i]] * scale;
  return values;
}

__device__ __forceinline__ void store_coded(MomentArray moment, const SharedCodebook& book, int64_t index,
                                            const Pack& values) {
  const float largest = reduce_lanes(largest_magnitude(values), Max{});
  Raw<uint8_t> codes;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const float share = values[i] / (largest > 0 ? largest : 1.0F);
    int below = 0;  // how many midpoints are
#pragma unroll
    for (int step = kCodes / 2; step > 0; step /= 2)
      below += book.midpoints[below + step - 1] < share ? step : 0;
    codes.items[i] = static_cast<uint8_t>(below);
  }
  write(static_cast<uint8_t*>(moment.data) + index, kPack, codes);
  __syncwarp();  // every lane has read the old scale
  if (threadIdx.x % kWarp == 0) moment.scales[index / kCodedBlock] = largest;
}

__global__ void __launch_bounds__(kThreads) adamw_8bit(AdamArgs args) {
  __shared__ SharedCodebook with_sign;
  __shared__ SharedCodebook without_sign;
  fill(with_sign, args.codebooks->dynamic_signed);
  fill(without_sign, args.codebooks->dynamic_unsigned);
  __syncthreads();

  const int64_t index = global_thread() * kPack;
  if (index >= args.size) return;  // whole warps
  Pack m = load_coded(args.first, with_sign, index);
  Pack v = load_coded(args.second, without_sign, index);
  update(args, index, kPack, m, v);
  store_coded(args.first, with_sign, index, m);
  store_coded(args.second, without_sign, index, v);
}

}  // namespace

void launch(const SumOfSquaresArgs& args) {
  SumOfSquaresArgs total = args;
  total.size = blocks_for(1, args.size);
  if (total.size > SumOfSquaresArgs::kPartials) total.size = SumOfSquaresArgs::kPartials;
  enqueue("partial_squares", partial_squares, total.size, kThreads, args);
  enqueue("total_squares", total_squares, 1, kThreads, total);
}

void launch(const AdamArgs& args) {
  enqueue("adamw", args.first.scales != nullptr ? adamw_8bit : adamw, blocks_for(1, args.size), kThreads,
          args);
}

}  // namespace upcast::kernels::cuda
