// Tensor cores, one warp at a time: 16-bit operands, fp32 sums, and the copies that feed them.
//
// A fragment is a small matrix that is spread over the registers of a warp. With g = lane / 4 and
// t = lane % 4, a lane holds the elements below. A 32-bit register holds two neighbours, the
// first in its low half.
//
//   FragmentA, 16 x 16 (row, depth)   [0]: (g, 2t..)  [1]: (g + 8, 2t..)  [2]: (g, 2t + 8..)
//                                     [3]: (g + 8, 2t + 8..)
//   FragmentB, 16 x 8 (depth, col)    [0]: (2t.., g)  [1]: (2t + 8.., g)
//   FragmentC, 16 x 8 (row, col)      [0]: (g, 2t)  [1]: (g, 2t + 1)  [2]: (g + 8, 2t)  [3]: (g + 8, 2t + 1)
//
// All 32 lanes must reach each function that takes or returns a fragment together.
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/ptx.cuh"

namespace upcast::kernels::cuda {

struct FragmentA {
  uint32_t pairs[4];
};

struct FragmentB {
  uint32_t pairs[2];
};

struct FragmentC {
  float values[4];
  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

// Columns 0 to 7 and 8 to 15 of a 16 x 16 operand.
struct FragmentsB {
  FragmentB left;
  FragmentB right;
};

__device__ __forceinline__ int lane_index() {
  return static_cast<int>(threadIdx.x % kWarp);
}

// Where element `i` of this lane's FragmentC lies.
__device__ __forceinline__ int fragment_row(int i) {
  return lane_index() / 4 + i / 2 * 8;
}

__device__ __forceinline__ int fragment_col(int i) {
  return lane_index() % 4 * 2 + i % 2;
}

// Calls visit(n, i) for element i of fragment n.
template <int kCount, typename Visit>
__device__ __forceinline__ void for_elements(Visit visit) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(n, i);
  }
}

// c += a * b. Format is Fp16, or Bf16 from capability 8.0.
template <typename Format>
__device__ __forceinline__ void mma(FragmentC& c, const FragmentA& a, const FragmentB& b) {
  static_assert(std::is_same_v<Format, Bf16> || std::is_same_v<Format, Fp16>);
  if constexpr (std::is_same_v<Format, Bf16>) {
    ptx::mma_bf16(c.values, a.pairs, b.pairs);
  } else {
    ptx::mma_fp16(c.values, a.pairs, b.pairs);
  }
}

// Two values as one register, rounded to nearest.
template <typename Format>
__device__ __forceinline__ uint32_t encode_pair(float first, float second) {
  if constexpr (std::is_same_v<Format, Bf16>) {
    return same_bits<uint32_t, __nv_bfloat162_raw>(__floats2bfloat162_rn(first, second));
  } else {
    return same_bits<uint32_t, __half2_raw>(__floats2half2_rn(first, second));
  }
}

// Two neighbouring results as the first operand of the next product. No value changes lanes.
template <typename Format>
__device__ __forceinline__ FragmentA as_operand(const FragmentC& left, const FragmentC& right) {
  return {{encode_pair<Format>(left[0], left[1]), encode_pair<Format>(left[2], left[3]),
           encode_pair<Format>(right[0], right[1]), encode_pair<Format>(right[2], right[3])}};
}

// Where the 16-byte piece number `piece` of a row lies. Pieces are permuted so that those of eight
// consecutive rows fall into different banks, since padding would not fit Turing's shared memory.
template <int kPieces>
__device__ __forceinline__ int swizzled(int row, int piece) {
  constexpr unsigned kGroup = kPieces < 8 ? kPieces : 8;
  const unsigned turn = static_cast<unsigned>(row) / (8 / kGroup) % kGroup;
  const auto index = static_cast<unsigned>(piece);
  return row * kPieces + static_cast<int>(index / kGroup * kGroup + (index % kGroup ^ turn));
}

// Every tile that was fetched is complete, and no thread is still reading one from before.
__device__ __forceinline__ void await_tiles() {
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
}

// The loads take a 16 x 16 block of shared memory. `at(i, j)` is the address of the element in its stored row
// i, at j = 0 or 8; the eight values from there must be contiguous and 16-byte aligned. There is no bank
// conflict if eight consecutive rows differ in bits 4 to 6 of that address.

// Stored as [row, depth].
template <typename At>
__device__ __forceinline__ FragmentA load_a(At at) {
  FragmentA a;
  ptx::ldmatrix(a.pairs, at(lane_index() % 16, lane_index() / 16 * 8));
  return a;
}

// Stored as [depth, row].
template <typename At>
__device__ __forceinline__ FragmentA load_a_transposed(At at) {
  FragmentA a;
  ptx::ldmatrix_trans(a.pairs, at(lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2 * 8));
  return a;
}

// Stored as [col, depth], like the weight of a linear layer.
template <typename At>
__device__ __forceinline__ FragmentsB load_b(At at) {
  uint32_t pairs[4];
  ptx::ldmatrix(pairs, at(lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2 * 8));
  return {{{pairs[0], pairs[1]}}, {{pairs[2], pairs[3]}}};
}

// Stored as [depth, col].
template <typename At>
__device__ __forceinline__ FragmentsB load_b_transposed(At at) {
  uint32_t pairs[4];
  ptx::ldmatrix_trans(pairs, at(lane_index() % 16, lane_index() / 16 * 8));
  return {{{pairs[0], pairs[1]}}, {{pairs[2], pairs[3]}}};
}

}  // namespace upcast::kernels::cuda
