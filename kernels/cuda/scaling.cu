// Scaling by powers of two, on the way into and out of fp16 and fp8 operations.
#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/scaling_args.h"

namespace upcast::kernels::cuda {
namespace {

// Magnitudes order like their bits, with NaN above infinity, and a maximum has the same value in any order.
__device__ __forceinline__ void raise_to(float* largest, float magnitude) {
  atomicMax(reinterpret_cast<unsigned*>(largest), same_bits<unsigned>(magnitude) & 0x7FFFFFFFU);
}

// A row of activations whose largest magnitude lies between these is as accurate in fp16 without a scale:
// what turns subnormal is off by at most 2^-21 of that. Most rows are such, and their products then need no
// pass to scale them back. Backward always scales, because the many small values of a softmax do not cancel.
constexpr float kLeastUnscaled = 0x1p-4F;
constexpr float kMostUnscaled = 0x1p15F;

__global__ void __launch_bounds__(kRowThreads) quantise_rows(QuantiseRowsArgs args) {
  const int64_t row = blockIdx.x;
  const int64_t cols = row < args.source.rows ? args.source.cols : 0;
  float largest = 0;
  for_row_packs(cols, [&](int64_t col, int count) {
    largest = Max{}(largest, largest_magnitude(decode(args.source, row, col, count)));
  });
  largest = reduce_block(largest, Max{}, 0.0F);
  const bool fp8 = args.scaling == RowScaling::fp8;
  const bool fits = args.scaling == RowScaling::fp16 && largest >= kLeastUnscaled && largest < kMostUnscaled;
  const float scale = fits ? 1.0F : row_scale(largest, args.scaling);
  if (threadIdx.x == 0) args.inverse_scales[row] = 1.0F / scale;

  for_row_packs(args.out_stride, [&](int64_t col, int count) {
    Pack values = col < cols ? decode(args.source, row, col, pack_size(col, cols)) : Pack{};
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] *= scale;
    const int64_t index = row * args.out_stride + col;
    if (!fp8) return store_as<Fp16>(args.out, index, count, values);
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = unless_infinite(values[i]);
    store_as<E4m3>(args.out, index, count, values);
  });
}

// A block takes a tile of kMaxRows x kThreads. Its warps share the rows; then each thread finishes a column.
constexpr int kMaxRows = 128;
constexpr int kWarps = kThreads / kWarp;
static_assert(kWarp * kPack == kThreads);

__global__ void __launch_bounds__(kThreads, 2) column_max(ColumnMaxArgs args) {
  __shared__ float of_warp[kWarps][kThreads];
  const int64_t tiles_across = divide_up(args.source.cols, kThreads);
  const int64_t top = blockIdx.x / tiles_across * kMaxRows;
  const int64_t left = blockIdx.x % tiles_across * kThreads;
  const unsigned warp = threadIdx.x / kWarp;
  const unsigned offset = threadIdx.x % kWarp * kPack;
  const int count = pack_size(left + offset, args.source.cols);

  Pack largest{};
#pragma unroll 1
  for (int64_t row = top + warp; count > 0 && row < top + kMaxRows && row < args.source.rows; row += kWarps) {
    const Pack values = decode(args.source, row, left + offset, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) largest[i] = Max{}(largest[i], fabsf(values[i]));
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) of_warp[warp][offset + i] = largest[i];
  __syncthreads();

  float column = 0;
  for (const auto& partial : of_warp) column = Max{}(column, partial[threadIdx.x]);
  if (left + threadIdx.x < args.source.cols) raise_to(args.largest + left + threadIdx.x, column);
}

// A thread transposes kPack x kPack values in its registers. A warp's threads lie 8 down and 4 across, so
// that it reads and writes whole 32-byte sectors, and a block's warps lie side by side.
constexpr int kLanesDown = 8;
constexpr int kTileRows = kLanesDown * kPack;
constexpr int kTileCols = kThreads / kLanesDown * kPack;

__global__ void __launch_bounds__(kThreads, 2) quantise_columns(QuantiseColumnsArgs args) {
  const int64_t tiles_across = divide_up(args.source.cols, kTileCols);
  const int64_t row = blockIdx.x / tiles_across * kTileRows + threadIdx.x % kLanesDown * kPack;
  const int64_t col = blockIdx.x % tiles_across * kTileCols + threadIdx.x / kLanesDown * kPack;
  const int height = pack_size(row, args.source.rows);
  const int width = pack_size(col, args.source.cols);
  if (height == 0 || width == 0) return;

  Pack scales = load(args.largest, col, width);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    scales[i] = row_scale(scales[i], RowScaling::fp8);
    if (row == 0 && i < width) args.inverse_scales[col + i] = 1.0F / scales[i];
  }
  uint64_t columns[kPack] = {};  // little-endian: the first row is the lowest byte
#pragma unroll 1
  for (int down = 0; down < height; ++down) {
    const Pack values = decode(args.source, row + down, col, width);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      columns[i] |= uint64_t{E4m3::encode(unless_infinite(values[i] * scales[i]))} << 8 * down;
    }
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i < width)
      write(args.out + (col + i) * args.out_stride + row, height, same_bits<Raw<uint8_t>>(columns[i]));
  }
}

__global__ void __launch_bounds__(kThreads) scale_rows(ScaleRowsArgs args) {
  const auto [row, col, count] = locate(args.rows, args.cols);
  if (count == 0) return;
  const float scale = args.scales[row];
  if (scale == 1.0F) return;
  Pack values = load(args.values, row * args.cols + col, count);
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] *= scale;
  store(args.values, row * args.cols + col, count, values);
}

__device__ int example_of(const PackedRows& packed, int64_t row) {
  int low = 0;  // offsets[low] <= row < offsets[high]
  for (int high = packed.examples; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (packed.offsets[middle] <= row) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

__global__ void __launch_bounds__(kRowThreads) example_max(ExampleMaxArgs args) {
  const PackedRows& source = args.source;
  float largest = 0;
  for_row_packs(source.cols, [&](int64_t col, int count) {
    largest =
        Max{}(largest, largest_magnitude(load_any(source.values, blockIdx.x * source.stride + col, count)));
  });
  largest = reduce_block(largest, Max{}, 0.0F);
  if (threadIdx.x == 0) raise_to(args.largest + example_of(source, blockIdx.x), largest);
}

__global__ void __launch_bounds__(kThreads) convert_rows(ConvertRowsArgs args) {
  const PackedRows& source = args.source;
  const auto [row, col, count] = locate(source.rows, source.cols);
  if (count == 0) return;
  Pack values = load_any(source.values, row * source.stride + col, count);
  // One factor after the other: their product may lie outside fp32's range.
#pragma unroll
  for (int factor = 0; factor < 2; ++factor) {
    if (args.largest[factor] == nullptr) continue;
    float scale = row_scale(args.largest[factor][example_of(source, row)], RowScaling::fp16) * args.headroom;
    if (args.undo) scale = 1.0F / scale;
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] *= scale;
  }
  store_wide(args.out, row * args.out_stride + col, count, values);
}

}  // namespace

void launch(const QuantiseRowsArgs& args) {
  enqueue("quantise_rows", quantise_rows, args.out_rows, threads_for_row(args.source.cols), args);
}

void launch(const ColumnMaxArgs& args) {
  const int64_t tiles = divide_up(args.source.rows, kMaxRows) * divide_up(args.source.cols, kThreads);
  enqueue("column_max", column_max, tiles, kThreads, args);
}

void launch(const QuantiseColumnsArgs& args) {
  const int64_t tiles = divide_up(args.source.rows, kTileRows) * divide_up(args.source.cols, kTileCols);
  enqueue("quantise_columns", quantise_columns, tiles, kThreads, args);
}

void launch(const ScaleRowsArgs& args) {
  enqueue("scale_rows", scale_rows, blocks_for(args.rows, args.cols), kThreads, args);
}

void launch(const ExampleMaxArgs& args) {
  enqueue("example_max", example_max, args.source.rows, threads_for_row(args.source.cols), args);
}

void launch(const ConvertRowsArgs& args) {
  enqueue("convert_rows", convert_rows, blocks_for(args.source.rows, args.source.cols), kThreads, args);
}

}  // namespace upcast::kernels::cuda
