// Quantising a base while it is loaded, to the bits of kernels/reference/quantise.cpp. That relies on nvcc's
// defaults, IEEE division and subnormals, and on the build's --fmad=false.
#include <cfloat>

#include "kernels/codebook_search.h"
#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/quantise_args.h"

namespace upcast::kernels::cuda {
namespace {

__device__ __forceinline__ bool is_finite(float value) {
  return fabsf(value) <= FLT_MAX;
}

// A GPU's arithmetic gives another NaN than the host's, and scales are compared as bytes.
__device__ __forceinline__ float finite_or_nan(float value) {
  return same_bits<float>(is_finite(value) ? same_bits<uint32_t>(value) : 0x7FC00000U);
}

// One block per tile, which is read twice: for its scale, and from the cache for its codes.
__global__ void __launch_bounds__(kThreads) quantise_tiles(QuantiseTilesArgs args) {
  const int64_t tiles_across = divide_up(args.cols, args.block_cols);
  const int64_t top = blockIdx.x / tiles_across * args.block_rows;
  const int64_t left = blockIdx.x % tiles_across * args.block_cols;
  const int64_t height = args.rows - top < args.block_rows ? args.rows - top : args.block_rows;
  const int64_t width = args.cols - left < args.block_cols ? args.cols - left : args.block_cols;
  const int64_t packs_across = divide_up(width, kPack);
  const auto for_packs = [&](auto visit) {
#pragma unroll 1
    for (int64_t pack = threadIdx.x; pack < height * packs_across; pack += kThreads) {
      const int64_t col = pack % packs_across * kPack;
      visit((top + pack / packs_across) * args.cols + left + col, pack_size(col, width));
    }
  };

  float largest = 0;
  for_packs([&](int64_t index, int count) {
    const Pack values = load_any(args.values, index, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (is_finite(values[i])) largest = fmaxf(largest, fabsf(values[i]));
    }
  });
  largest = reduce_block(largest, Max{}, 0.0F);
  const float scale = largest == 0 ? 1.0F : fmaxf(largest / args.largest_code, FLT_MIN);
  if (threadIdx.x == 0) args.scales[blockIdx.x] = scale;

  for_packs([&](int64_t index, int count) {
    constexpr uint8_t kNan = 0x7F;  // in both types
    const Pack values = load_any(args.values, index, count);
    Raw<uint8_t> codes;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float x = values[i] / scale;
      codes.items[i] = !is_finite(x) ? kNan : args.out.type == Type::e4m3 ? E4m3::encode(x) : E5m2::encode(x);
    }
    write(static_cast<uint8_t*>(args.out.data) + index, count, codes);
  });
}

// One pack per thread, so a block of values lies in neighbouring lanes. Threads past the
// end stay for the shuffles.
__global__ void __launch_bounds__(kThreads) quantise_nf4(QuantiseNf4Args args) {
  const int64_t first = global_thread() * kPack;
  const int count = pack_size(first, args.size);
  const Pack values = count > 0 ? load_any(args.values, first, count) : Pack{};
  const float absmax = finite_or_nan(reduce_lanes(largest_magnitude(values), Max{}, args.block / kPack));
  if (count == 0) return;
  const int64_t block = first / args.block;
  if (first == block * args.block) args.absmax[block] = absmax;

  // bitsandbytes multiplies by the inverse, except in a short last block. The two differ at ties.
  const bool whole = (block + 1) * args.block <= args.size;
  const float scale = absmax < 1e-38F ? 1e-38F : absmax;
  const float inverse = 1 / scale;
  uint32_t word = 0;  // little-endian, with the earlier code in the high nibble of each byte
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    constexpr int kZero = 7;
    const float x = whole ? values[i] * inverse : values[i] / scale;
    word |= static_cast<uint32_t>(i < count ? nearest_code<16>(args.codebooks->nf4, x) : kZero)
            << 4 * (i ^ 1);
  }
  uint8_t* bytes = args.codes + first / 2;
  if (count == kPack && reinterpret_cast<uintptr_t>(bytes) % 4 == 0) {
    *reinterpret_cast<uint32_t*>(bytes) = word;
    return;
  }
  for (int i = 0; 2 * i < count; ++i) bytes[i] = static_cast<uint8_t>(word >> 8 * i);
}

// One block. The host adds the scales one after another in fp64. None is negative, so a sum of n in any order
// is within n * 2^-53 of the exact one, and the host's lies inside `margin` of this block's. Only where the
// two ends give different fp32 means, in a few matrices of a hundred, does one thread
// add in the host's order.
__global__ void __launch_bounds__(kRowThreads) mean_scale(MeanScaleArgs args) {
  double sum = 0;
  for_row_packs(args.size, [&](int64_t first, int count) {
    const Pack scales = load(args.absmax, first, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum += scales[i];
  });
  sum = reduce_block(sum, Add{}, 0.0);
  if (threadIdx.x != 0) return;

  const auto size = static_cast<double>(args.size);
  const double margin = sum * size * 0x1p-51;
  if (static_cast<float>((sum - margin) / size) < static_cast<float>((sum + margin) / size)) {
    sum = 0;
#pragma unroll 16
    for (int64_t i = 0; i < args.size; ++i) sum += args.absmax[i];
  }
  *args.mean = finite_or_nan(static_cast<float>(sum / size));
}

// One block per group of scales, and one scale per thread.
__global__ void __launch_bounds__(NestScalesArgs::kBlock) nest_scales(NestScalesArgs args) {
  const int64_t index = global_thread();
  const float centred = index < args.size ? args.absmax[index] - *args.mean : 0.0F;
  const float reach = reduce_block(fabsf(centred), Max{}, 0.0F);
  if (threadIdx.x == 0) args.nested[blockIdx.x] = finite_or_nan(reach);
  if (index >= args.size) return;
  const int code = reach > 0 ? tabled_dynamic_code(args.codebooks->dynamic_signed, centred * (1 / reach)) : 0;
  args.codes[index] = static_cast<uint8_t>(code);
}

}  // namespace

void launch(const QuantiseTilesArgs& args) {
  const int64_t tiles = divide_up(args.rows, args.block_rows) * divide_up(args.cols, args.block_cols);
  enqueue("quantise_tiles", quantise_tiles, tiles, kThreads, args);
}

void launch(const QuantiseNf4Args& args) {
  enqueue("quantise_nf4", quantise_nf4, blocks_for(1, args.size), kThreads, args);
}

void launch(const MeanScaleArgs& args) {
  enqueue("mean_scale", mean_scale, args.size > 0 ? 1 : 0, threads_for_row(args.size), args);
}

void launch(const NestScalesArgs& args) {
  constexpr int kBlock = NestScalesArgs::kBlock;
  enqueue("nest_scales", nest_scales, divide_up(args.size, kBlock), kBlock, args);
}

}  // namespace upcast::kernels::cuda
