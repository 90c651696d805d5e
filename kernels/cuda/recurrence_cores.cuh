// The one kind of product that the recurrence's scan is made of: 16 rows in a warp's registers, times a
// matrix of the chunk. On tensor cores and on plain ones, both factors and the result have the layout of
// FragmentC.
#pragma once

#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/recurrence_args.h"

namespace upcast::kernels::cuda {

// Whether a product takes the stored matrix as it is, or its transpose.
enum class Take { as_stored, transposed };

// The matrices are in bf16, and in shared memory: there is room for those of two chunks.
template <int kKeyWidth>
struct ScanOnTensorCores {
  static constexpr int kWidth = kKeyWidth;
  static constexpr int kKeyPieces = 2 * kChunk * kWidth / kPack;  // of 16 bytes
  static constexpr int kChunkPieces = kKeyPieces + 2 * kChunk * kChunk / kPack;
  static constexpr int kSharedBytes = 2 * kChunkPieces * static_cast<int>(sizeof(uint4));

  template <int kCols>
  struct Matrix {
    const uint4* pieces;
    __device__ __forceinline__ Matrix lower_half() const { return {pieces + kChunk * kCols / kPack}; }
  };

  // Starts to copy a chunk's matrices. They replace those of the chunk two before or after it.
  __device__ __forceinline__ static void fetch(const Chunks& chunks, int64_t chunk, int64_t of_keys,
                                               int64_t of_head) {
    copy<kWidth>(place(chunk), chunks.qk, of_keys, 2 * kChunk);
    copy<kChunk>(place(chunk) + kKeyPieces, chunks.mixers, of_head, chunks.readers);
  }
  __device__ __forceinline__ static void await() { await_tiles(); }

  __device__ __forceinline__ static Matrix<kWidth> qk(const Chunks&, int64_t chunk, int64_t /*of_keys*/) {
    return {place(chunk)};
  }
  __device__ __forceinline__ static Matrix<kChunk> mixers(const Chunks&, int64_t chunk, int64_t /*of_head*/) {
    return {place(chunk) + kKeyPieces};
  }

  // sums += a b. `a` is rounded to bf16.
  template <Take kTake, int kSums, int kDepth, int kCols>
  __device__ __forceinline__ static void add_product(FragmentC (&sums)[kSums], const FragmentC (&a)[kDepth],
                                                     Matrix<kCols> b) {
    const auto block_at = [b](int row, int piece) {
      return [=](int i, int j) { return b.pieces + swizzled<kCols / kPack>(8 * row + i, piece + j / 8); };
    };
#pragma unroll
    for (int d = 0; d < kDepth; d += 2) {
      const FragmentA left = as_operand<Bf16>(a[d], a[d + 1]);
#pragma unroll
      for (int n = 0; n < kSums; n += 2) {
        const FragmentsB right =
            kTake == Take::transposed ? load_b(block_at(n, d)) : load_b_transposed(block_at(d, n));
        mma<Bf16>(sums[n], left, right.left);
        mma<Bf16>(sums[n + 1], left, right.right);
      }
    }
  }

  __device__ __forceinline__ static float load_value(Array values, int64_t index) {
    return Bf16::decode(static_cast<const uint16_t*>(values.data)[index]);
  }
  __device__ __forceinline__ static void store_value(Array values, int64_t index, float value) {
    static_cast<uint16_t*>(values.data)[index] = Bf16::encode(value);
  }
  // `index` is even.
  __device__ __forceinline__ static void store_pair(Array values, int64_t index, float first, float second) {
    static_cast<uint32_t*>(values.data)[index / 2] = encode_pair<Bf16>(first, second);
  }

 private:
  __device__ __forceinline__ static uint4* place(int64_t chunk) {
    return ptx::dynamic_shared_memory() + static_cast<int>(chunk % 2) * kChunkPieces;
  }

  template <int kCols>
  __device__ __forceinline__ static void copy(uint4* to, Array matrices, int64_t matrix, int rows) {
    constexpr int kPieces = kCols / kPack;
    const uint4* from = static_cast<const uint4*>(matrices.data) + matrix * rows * kPieces;
#pragma unroll 1
    for (auto piece = static_cast<int>(threadIdx.x); piece < rows * kPieces; piece += blockDim.x)
      ptx::copy_async(to + swizzled<kPieces>(piece / kPieces, piece % kPieces), from + piece, true);
  }
};

// The matrices stay in global memory, in fp32 or bf16: two of them in fp32 would not fit Turing's shared
// memory.
template <int kKeyWidth>
struct ScanOnPlainCores {
  static constexpr int kWidth = kKeyWidth;
  static constexpr int kSharedBytes = 0;

  template <int kCols>
  struct Matrix {
    Array values;
    int64_t first;
    __device__ __forceinline__ Matrix lower_half() const { return {values, first + kChunk * kCols}; }
  };

  __device__ __forceinline__ static void fetch(const Chunks&, int64_t, int64_t, int64_t) {}
  __device__ __forceinline__ static void await() {}

  __device__ __forceinline__ static Matrix<kWidth> qk(const Chunks& chunks, int64_t /*chunk*/,
                                                      int64_t of_keys) {
    return {chunks.qk, of_keys * 2 * kChunk * kWidth};
  }
  __device__ __forceinline__ static Matrix<kChunk> mixers(const Chunks& chunks, int64_t /*chunk*/,
                                                          int64_t of_head) {
    return {chunks.mixers, of_head * chunks.readers * kChunk};
  }

  // A row of `a` is spread over four lanes, which take turns to lend their values. The loops over the depth
  // stay loops, to keep the code small, and so pick their fragment by comparing.
  template <Take kTake, int kSums, int kDepth, int kCols>
  __device__ __forceinline__ static void add_product(FragmentC (&sums)[kSums], const FragmentC (&a)[kDepth],
                                                     Matrix<kCols> b) {
    constexpr int kAlongDepth = kTake == Take::transposed ? 1 : kCols;
    constexpr int kAlongResult = kTake == Take::transposed ? kCols : 1;
#pragma unroll 1
    for (int d = 0; d < kDepth; ++d) {
      FragmentC own = a[0];
#pragma unroll
      for (int other = 1; other < kDepth; ++other) {
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i] = d == other ? a[other][i] : own[i];
      }
#pragma unroll 1
      for (int turn = 0; turn < 8; ++turn) {
        const bool odd = turn % 2 != 0;
        const float upper = __shfl_xor_sync(kAllLanes, odd ? own[1] : own[0], turn / 2);
        const float lower = __shfl_xor_sync(kAllLanes, odd ? own[3] : own[2], turn / 2);
        const int depth = 8 * d + (fragment_col(0) ^ turn);
        const int64_t first = b.first + depth * kAlongDepth + fragment_col(0) * kAlongResult;
#pragma unroll
        for (int n = 0; n < 2 * kSums; ++n) {
          const float value = load_value(b.values, first + (n / 2 * 8 + n % 2) * kAlongResult);
          sums[n / 2][n % 2] = fmaf(upper, value, sums[n / 2][n % 2]);
          sums[n / 2][n % 2 + 2] = fmaf(lower, value, sums[n / 2][n % 2 + 2]);
        }
      }
    }
  }

  __device__ __forceinline__ static float load_value(Array values, int64_t index) {
    return values.type == Type::fp32 ? static_cast<const float*>(values.data)[index]
                                     : ScanOnTensorCores<kWidth>::load_value(values, index);
  }
  __device__ __forceinline__ static void store_value(Array values, int64_t index, float value) {
    if (values.type != Type::fp32) return ScanOnTensorCores<kWidth>::store_value(values, index, value);
    static_cast<float*>(values.data)[index] = value;
  }
  __device__ __forceinline__ static void store_pair(Array values, int64_t index, float first, float second) {
    store_value(values, index, first);
    store_value(values, index + 1, second);
  }
};

}  // namespace upcast::kernels::cuda
