// The operands of a block-scaled fp8 product.
#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/product_args.h"

namespace upcast::kernels::cuda {
namespace {

constexpr int kPacksPerBlock = kScaleBlock / kPack;

// One pack per thread, so that half a warp shares a scale.
__global__ void __launch_bounds__(kThreads) quantise_blocks(QuantiseBlocksArgs args) {
  const auto [row, col, inside] = locate(args.rows, args.cols);
  const int count = row < args.source_rows ? pack_size(col, args.source_cols) : 0;
  Pack values = count > 0 ? load(args.source, row * args.source_stride + col, count) : Pack{};
  const float scale =
      row_scale(reduce_lanes(largest_magnitude(values), Max{}, kPacksPerBlock), RowScaling::fp8);
  if (inside == 0) return;
  if (col % kScaleBlock == 0) args.inverse_scales[col / kScaleBlock * args.rows + row] = 1.0F / scale;
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] = unless_infinite(values[i] * scale);
  store_as<E4m3>(args.out, row * args.cols + col, kPack, values);
}

static_assert(kPacksPerBlock * kPacksPerBlock == kThreads);

// A block of threads moves a block of codes, each thread kPack x kPack of them. A warp's threads lie 8 down
// and 4 across, so that it reads and writes whole 32-byte sectors in either orientation.
__global__ void __launch_bounds__(kThreads) stack_blocks(const __grid_constant__ StackBlocksArgs args) {
  const int64_t out_down = blockIdx.x / args.scale_stride;
  const int64_t out_across = blockIdx.x % args.scale_stride;
  if (out_across >= args.across) {
    if (threadIdx.x == 0) args.scales[blockIdx.x] = 0;
    return;
  }
  int64_t down = args.transposes ? out_across : out_down;
  const int64_t across = args.transposes ? out_down : out_across;
  int index = 0;
  for (; index + 1 < args.count && down >= args.parts[index].rows / kScaleBlock; ++index) {
    down -= args.parts[index].rows / kScaleBlock;
  }
  const Source& part = args.parts[index];
  if (threadIdx.x == 0) args.scales[blockIdx.x] = part.scales[down * part.scale_stride + across];

  const unsigned top = (threadIdx.x % 8 + threadIdx.x / (kThreads / 2) * 8) * kPack;
  const unsigned left = threadIdx.x / 8 % kPacksPerBlock * kPack;
  const int64_t row = down * kScaleBlock + top;
  const int64_t col = across * kScaleBlock + left;
  const int width = pack_size(col, part.cols);
  const auto* codes = static_cast<const uint8_t*>(part.values.data);
  uint64_t lines[kPack];  // little-endian: the first column is the lowest byte
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const bool exists = row + i < part.rows && width > 0;
    lines[i] = exists ? same_bits<uint64_t>(read(codes + (row + i) * part.stride + col, width)) : 0;
  }

  const int64_t stride = args.across * kScaleBlock;
  uint8_t* out = args.out + (out_down * kScaleBlock + (args.transposes ? left : top)) * stride +
                 out_across * kScaleBlock + (args.transposes ? top : left);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    uint64_t column = 0;
#pragma unroll
    for (int j = 0; j < kPack; ++j) column |= (lines[j] >> 8 * i & 0xFFU) << 8 * j;
    *reinterpret_cast<uint64_t*>(out + i * stride) = args.transposes ? column : lines[i];
  }
}

}  // namespace

void launch(const QuantiseBlocksArgs& args) {
  enqueue("quantise_blocks", quantise_blocks, blocks_for(args.rows, args.cols), kThreads, args);
}

void launch(const StackBlocksArgs& args) {
  enqueue("stack_blocks", stack_blocks, args.down * args.scale_stride, kThreads, args);
}

}  // namespace upcast::kernels::cuda
