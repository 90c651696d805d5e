// Dequantises and stacks a fused projection's weights and LoRA factors into its GEMMs' operands, and scatters
// the factors' gradients back.
#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/product_args.h"

namespace upcast::kernels::cuda {
namespace {

__device__ __forceinline__ int64_t index_in(const Strided& matrix, int64_t expert, int64_t row, int64_t col) {
  return expert * matrix.expert + row * matrix.row + col * matrix.col;
}

template <typename T>
__device__ __forceinline__ void advance(T*& pointer, int64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  if (pointer != nullptr) pointer = reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + bytes);
}

__host__ __device__ int64_t blocks_of(const StackArgs& args, int part) {
  const Source& source = args.parts[part].source;
  return divide_up(args.experts * source.rows * divide_up(source.cols, kPack), kThreads);
}

// One pack per thread.
__device__ __forceinline__ void widen_part(const StackArgs& args, const StackArgs::Part& part,
                                           int64_t thread) {
  Source source = part.source;
  auto [row, col, count] = locate(args.experts * source.rows, source.cols, thread);
  if (count == 0) return;
  int64_t expert = 0;
  if (args.experts > 1) {
    expert = row / source.rows;
    row -= expert * source.rows;
    const int64_t bytes = expert * args.spacing;
    advance(source.values.data, bytes);
    advance(source.codes, bytes);
    advance(source.scales, bytes);
    advance(source.scale_codes, bytes);
    advance(source.group_scales.data, bytes);
    advance(source.nested, bytes);
    advance(source.nested_offset, bytes);
  }
  const Pack values = decode(source, row, col, count);
  const int64_t index = index_in(part.out, expert, row, col);
  if (part.out.col == 1) return store_wide(part.out.values, index, count, values);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i < count) store_one(part.out.values, index + i * part.out.col, values[i]);
  }
}

__host__ __device__ int64_t values_per_expert(const LowRankPair& pair) {
  return pair.rank * (pair.out + pair.in * pair.copies);
}

// An element of `all_b` or `all_a`, and the member's element that it stands for, if there is one.
struct Element {
  Array all;
  int64_t in_all;
  Array own;
  int64_t in_own;
  float scale;
};

// Counts through each expert's `all_b`, then its `all_a`.
__device__ __forceinline__ Element element_of(const LowRankPair& pair, int64_t number) {
  const int64_t expert = number / values_per_expert(pair);
  number -= expert * values_per_expert(pair);
  const bool of_b = number < pair.out * pair.rank;
  if (!of_b) number -= pair.out * pair.rank;
  const int64_t cols = of_b ? pair.rank : pair.in * pair.copies;
  const int64_t row = number / cols;
  const int64_t col = number - row * cols;

  const Strided& all = of_b ? pair.all_b : pair.all_a;
  Element element{all.values, index_in(all, expert, row, col), {}, 0, 1.0F};
  for (int i = 0; i < pair.count; ++i) {
    const LowRankPair::Member& member = pair.members[i];
    const int64_t own_row = row - (of_b ? member.column : member.first_rank);
    const int64_t own_col = col - (of_b ? member.first_rank : pair.copies > 1 ? i * pair.in : 0);
    if (own_row < 0 || own_row >= (of_b ? member.out : member.rank)) continue;
    if (own_col < 0 || own_col >= (of_b ? member.rank : pair.in)) continue;
    const Strided& own = of_b ? member.b : member.a;
    element.own = own.values;
    element.in_own = index_in(own, expert, own_row, own_col);
    if (of_b) element.scale = member.scale;
  }
  return element;
}

// The parts' blocks come first, in order, and then the factors'.
__global__ void __launch_bounds__(kThreads) stack(const __grid_constant__ StackArgs args) {
  int64_t block = blockIdx.x;
  int part = 0;
  for (; part < args.count && block >= blocks_of(args, part); ++part) block -= blocks_of(args, part);
  const int64_t thread = block * kThreads + threadIdx.x;
  if (part < args.count) return widen_part(args, args.parts[part], thread);

  if (thread >= args.experts * values_per_expert(args.factors)) return;
  const Element element = element_of(args.factors, thread);
  store_one(element.all, element.in_all,
            element.own.data != nullptr ? load_one(element.own, element.in_own) * element.scale : 0.0F);
}

__global__ void __launch_bounds__(kThreads) collect(const __grid_constant__ CollectArgs args) {
  if (global_thread() >= values_per_expert(args.gradients)) return;
  const Element element = element_of(args.gradients, global_thread());
  if (element.own.data == nullptr) return;
  static_cast<float*>(element.own.data)[element.in_own] +=
      static_cast<const float*>(element.all.data)[element.in_all] * element.scale;
}

}  // namespace

void launch(const StackArgs& args) {
  int64_t blocks = divide_up(args.experts * values_per_expert(args.factors), kThreads);
  for (int part = 0; part < args.count; ++part) blocks += blocks_of(args, part);
  enqueue("stack", stack, blocks, kThreads, args);
}

void launch(const CollectArgs& args) {
  enqueue("collect", collect, divide_up(values_per_expert(args.gradients), kThreads), kThreads, args);
}

}  // namespace upcast::kernels::cuda
