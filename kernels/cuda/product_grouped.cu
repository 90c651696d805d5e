// One GEMM for each expert in one launch, with the experts' ends read on the device: on tensor cores for
// 16-bit operands, and on the CUDA cores for any. A block computes one tile of one expert's result.
#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/product_args.h"

namespace upcast::kernels::cuda {
namespace {

// Where a tile's operands and result start, in elements, and how much of each exists.
struct Tile {
  int64_t a;
  int64_t b;
  int64_t out;
  int rows;  // none: the block has nothing to do
  int cols;
  int64_t depth;
};

// Tiles of rows are numbered so that expert e's start at (its first row) / size + e. That leaves each expert
// enough of them, and the host need not know the ends to size the grid.
__host__ __device__ int64_t tiles_down(const GroupedArgs& args, int size) {
  return args.sums_rows ? args.experts * divide_up(args.height, size) : args.height / size + args.experts;
}

__device__ __forceinline__ int within(int64_t left, int size) {
  return left >= size ? size : left > 0 ? static_cast<int>(left) : 0;
}

template <int kSize>
__device__ __forceinline__ Tile own_tile(const GroupedArgs& args) {
  const int64_t across = divide_up(args.width, kSize);
  const int64_t down = blockIdx.x / across;
  const int64_t col = (blockIdx.x - down * across) * kSize;
  const auto start_of = [&](int64_t expert) -> int64_t { return expert == 0 ? 0 : args.ends[expert - 1]; };
  const int cols = within(args.width - col, kSize);
  if (args.sums_rows) {
    const int64_t expert = down / divide_up(args.height, kSize);
    const int64_t row = (down - expert * divide_up(args.height, kSize)) * kSize;
    const int64_t start = start_of(expert);
    return {row * args.a.row + start * args.a.col,
            start * args.b.row + col * args.b.col,
            expert * args.out.expert + row * args.out.row + col * args.out.col,
            within(args.height - row, kSize),
            cols,
            args.ends[expert] - start};
  }
  int expert = 0;
  for (int after = args.experts; after - expert > 1;) {
    const int middle = (expert + after) / 2;
    if (start_of(middle) / kSize + middle <= down) {
      expert = middle;
    } else {
      after = middle;
    }
  }
  const int64_t row = start_of(expert) + (down - start_of(expert) / kSize - expert) * kSize;
  return {row * args.a.row,
          expert * args.b.expert + col * args.b.col,
          row * args.out.row + col * args.out.col,
          within(args.ends[expert] - row, kSize),
          cols,
          args.depth};
}

__device__ __forceinline__ void finish(const GroupedArgs& args, const Tile& tile, int row, int col,
                                       float sum) {
  if (row >= tile.rows || col >= tile.cols) return;
  const int64_t index = tile.out + row * args.out.row + col * args.out.col;
  store_one(args.out.values, index,
            sum * args.alpha + (args.accumulate ? load_one(args.out.values, index) : 0.0F));
}

constexpr int kPlainSize = 64;
constexpr int kPlainDepth = 16;
constexpr int kPlainSide = 16;  // threads
constexpr int kPlainEach = kPlainSize / kPlainSide;
static_assert(kPlainSide * kPlainSide == kThreads);

using PlainPanel = float[kPlainDepth][kPlainSize + 1];

// `lines` rows of a, or columns of b. Neighbouring threads read neighbouring values.
__device__ __forceinline__ void fill(PlainPanel& panel, Array values, int64_t start, int64_t line_stride,
                                     int64_t depth_stride, int lines, int64_t depth) {
  for (auto i = static_cast<int>(threadIdx.x); i < kPlainDepth * kPlainSize; i += kThreads) {
    const int line = depth_stride == 1 ? i / kPlainDepth : i % kPlainSize;
    const int step = depth_stride == 1 ? i % kPlainDepth : i / kPlainSize;
    panel[step][line] = line < lines && step < depth
                            ? load_one(values, start + line * line_stride + step * depth_stride)
                            : 0.0F;
  }
}

__global__ void __launch_bounds__(kThreads) grouped_plain(GroupedArgs args) {
  __shared__ PlainPanel a;
  __shared__ PlainPanel b;
  const Tile tile = own_tile<kPlainSize>(args);
  if (tile.rows == 0) return;
  const auto row = static_cast<int>(threadIdx.x / kPlainSide);
  const auto col = static_cast<int>(threadIdx.x % kPlainSide);
  float sums[kPlainEach][kPlainEach] = {};
  for (int64_t done = 0; done < tile.depth; done += kPlainDepth) {
    fill(a, args.a.values, tile.a + done * args.a.col, args.a.row, args.a.col, tile.rows, tile.depth - done);
    fill(b, args.b.values, tile.b + done * args.b.row, args.b.col, args.b.row, tile.cols, tile.depth - done);
    __syncthreads();
    for (int step = 0; step < kPlainDepth && row < tile.rows && col < tile.cols; ++step) {
#pragma unroll
      for (int i = 0; i < kPlainEach; ++i) {
#pragma unroll
        for (int j = 0; j < kPlainEach; ++j) {
          sums[i][j] = fmaf(a[step][row + i * kPlainSide], b[step][col + j * kPlainSide], sums[i][j]);
        }
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kPlainEach; ++i) {
#pragma unroll
    for (int j = 0; j < kPlainEach; ++j)
      finish(args, tile, row + i * kPlainSide, col + j * kPlainSide, sums[i][j]);
  }
}

// Eight warps lie 2 down and 4 across a tile, each with 64 x 32 sums.
constexpr int kSize = 128;
constexpr int kDepth = 32;
constexpr int kFragmentsDown = 4;
constexpr int kFragmentsAcross = 4;

// kSize lines by kDepth of an operand in shared memory, oriented as in global memory. A spare pack after each
// stored row keeps ldmatrix free of bank conflicts.
template <bool kDepthContiguous>
struct Panel {
  static constexpr int kRows = kDepthContiguous ? kSize : kDepth;
  static constexpr int kCols = kDepthContiguous ? kDepth : kSize;
  static constexpr int kPacks = kRows * kCols / kPack;
  alignas(16) uint16_t values[kRows][kCols + kPack];

  // Starts the copy of what exists, with zeros beyond. A short or misaligned pack is copied at once.
  __device__ __forceinline__ void fetch(const uint16_t* from, int64_t stride, int lines, int64_t depth) {
    const int64_t rows = kDepthContiguous ? lines : depth;
    const int64_t cols = kDepthContiguous ? depth : lines;
#pragma unroll
    for (int turn = 0; turn < kPacks / kThreads; ++turn) {
      const auto pack = static_cast<int>(turn * kThreads + threadIdx.x);
      const int row = pack / (kCols / kPack);
      const int col = pack % (kCols / kPack) * kPack;
      const int count = row < rows ? pack_size(col, cols) : 0;
      const uint16_t* source = count > 0 ? from + row * stride + col : from;
      if (is_whole(source, count)) {
        ptx::copy_async(&values[row][col], source, /*present=*/true);
      } else {
        *reinterpret_cast<Raw<uint16_t>*>(&values[row][col]) = read(source, count);
      }
    }
  }

  // The 16 x 16 block at a line and a step of the depth, for mma.cuh's loads.
  __device__ __forceinline__ auto block(int line, int step) const {
    return [=, this](int i, int j) {
      return kDepthContiguous ? &values[line + i][step + j] : &values[step + i][line + j];
    };
  }
};

// The next panels are on their way while these are multiplied.
template <typename Format, bool kDepthInA, bool kDepthInB>
__global__ void __launch_bounds__(kThreads) grouped_tensor(GroupedArgs args) {
  __shared__ Panel<kDepthInA> a[2];
  __shared__ Panel<kDepthInB> b[2];
  const Tile tile = own_tile<kSize>(args);
  if (tile.rows == 0) return;
  const auto fetch = [&](int64_t done, int side) {
    a[side].fetch(static_cast<const uint16_t*>(args.a.values.data) + tile.a + done * args.a.col,
                  kDepthInA ? args.a.row : args.a.col, tile.rows, tile.depth - done);
    b[side].fetch(static_cast<const uint16_t*>(args.b.values.data) + tile.b + done * args.b.row,
                  kDepthInB ? args.b.col : args.b.row, tile.cols, tile.depth - done);
    ptx::commit_copies();
  };
  const auto warp = static_cast<int>(threadIdx.x / kWarp);
  const int top = warp / 4 * 16 * kFragmentsDown;
  const int left = warp % 4 * 8 * kFragmentsAcross;

  FragmentC sums[kFragmentsDown][kFragmentsAcross] = {};
  if (tile.depth > 0) fetch(0, 0);
  int side = 0;
  for (int64_t done = 0; done < tile.depth; done += kDepth, side ^= 1) {
    ptx::wait_for_copies<0>();
    __syncthreads();  // this side has arrived, and no warp still reads the other
    if (done + kDepth < tile.depth) fetch(done + kDepth, side ^ 1);
    if (top >= tile.rows || left >= tile.cols) continue;  // whole warps
#pragma unroll
    for (int step = 0; step < kDepth; step += 16) {
      FragmentsB columns[kFragmentsAcross / 2];
#pragma unroll
      for (int j = 0; j < kFragmentsAcross / 2; ++j) {
        const auto at = b[side].block(left + 16 * j, step);
        columns[j] = kDepthInB ? load_b(at) : load_b_transposed(at);
      }
#pragma unroll
      for (int i = 0; i < kFragmentsDown; ++i) {
        if (top + 16 * i >= tile.rows) continue;
        const auto at = a[side].block(top + 16 * i, step);
        const FragmentA rows = kDepthInA ? load_a(at) : load_a_transposed(at);
#pragma unroll
        for (int j = 0; j < kFragmentsAcross / 2; ++j) {
          mma<Format>(sums[i][2 * j], rows, columns[j].left);
          mma<Format>(sums[i][2 * j + 1], rows, columns[j].right);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kFragmentsDown; ++i) {
#pragma unroll
    for (int j = 0; j < kFragmentsAcross; ++j) {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        finish(args, tile, top + 16 * i + fragment_row(n), left + 8 * j + fragment_col(n), sums[i][j][n]);
      }
    }
  }
}

using Kernel = void (*)(GroupedArgs);

template <typename Format>
Kernel kernel_for_rows(const GroupedArgs& args) {
  return args.b.row == 1 ? grouped_tensor<Format, true, true> : grouped_tensor<Format, true, false>;
}

}  // namespace

void launch(const GroupedArgs& args) {
  // Gradients of weights come from activations, which are never fp16.
  const Kernel kernel = !args.tensor_cores                 ? grouped_plain
                        : args.sums_rows                   ? grouped_tensor<Bf16, false, false>
                        : args.a.values.type == Type::bf16 ? kernel_for_rows<Bf16>(args)
                                                           : kernel_for_rows<Fp16>(args);
  const int size = args.tensor_cores ? kSize : kPlainSize;
  enqueue("grouped_product", kernel, tiles_down(args, size) * divide_up(args.width, size), kThreads, args);
}

}  // namespace upcast::kernels::cuda
