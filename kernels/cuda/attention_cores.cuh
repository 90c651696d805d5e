// The two products that attention is made of, on tensor cores and on plain ones. Both keep their results in
// the layout of FragmentC, so one source serves both.
//
// A tile is some tokens of one head in shared memory, padded with zeros to kWidth values. A warp owns 16
// tokens, and meets the other side's kStep at a time.
#pragma once

#include "kernels/cuda/attention_args.h"
#include "kernels/cuda/mma.cuh"

namespace upcast::kernels::cuda {

constexpr int kWarpRows = 16;

// One head of one example.
struct HeadRows {
  Array values;
  int64_t origin;  // the index of its first value
  int64_t stride;
  int head_dim;
};

// Shares a tile's packs among the block: calls visit(row, col) for this thread's.
template <int kWidth, typename Visit>
__device__ __forceinline__ void for_tile_packs(int rows, Visit visit) {
  constexpr unsigned kPacks = kWidth / kPack;
  static_assert(kWarp % kPacks == 0);
  const auto col = static_cast<int>(threadIdx.x % kPacks * kPack);
  const auto step = static_cast<int>(blockDim.x / kPacks);
#pragma unroll 1
  for (auto row = static_cast<int>(threadIdx.x / kPacks); row < rows; row += step) visit(row, col);
}

template <typename Format, int kHeadWidth>
struct TensorCores {
  static constexpr int kWidth = kHeadWidth;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  // Turing's copies pass through registers, and the widest heads leave too few. The host does not see this
  // step, and sizes shared memory for the longer one.
  static constexpr int kStep = kWidth == 64 ? 64 : kWidth == 256 ? 16 : 32;
#else
  static constexpr int kStep = kWidth == 64 ? 64 : 32;
#endif
  static constexpr int kPieces = kWidth / 8;  // per row of a tile

  // Starts to fill a tile with the tokens from `first` on. Those outside [0, end) become zeros.
  __device__ __forceinline__ static void fetch(uint4* tile, int rows, const HeadRows& from, int first,
                                               int end) {
    const uint16_t* values = static_cast<const uint16_t*>(from.values.data) + from.origin;
    for_tile_packs<kWidth>(rows, [&](int row, int col) {
      const int token = first + row;
      const bool present = token >= 0 && token < end && col < from.head_dim;
      ptx::copy_async(tile + swizzled<kPieces>(row, col / 8),
                      present ? values + token * from.stride + col : values, present);
    });
  }

  // dots[n] += the 16 rows of `own` times the rows from 8 * n of `other`.
  template <int kCount>
  __device__ __forceinline__ static void add_dots(FragmentC (&dots)[kCount], const uint4* own,
                                                  const uint4* other) {
#pragma unroll 1
    for (int group = 0; group < kPieces; group += 8) {
#pragma unroll
      for (int piece = 0; piece < (kPieces < 8 ? kPieces : 8); piece += 2) {
        const FragmentA a = load_a(block_at(own + group, piece));
#pragma unroll
        for (int n = 0; n < kCount; n += 2) {
          const FragmentsB b = load_b(block_at(other + 8 * n * kPieces + group, piece));
          mma<Format>(dots[n], a, b.left);
          mma<Format>(dots[n + 1], a, b.right);
        }
      }
    }
  }

  // sums += weights * the rows of `other`. The weights are rounded to Format.
  template <int kCount>
  __device__ __forceinline__ static void add_weighted(FragmentC (&sums)[kWidth / 8],
                                                      const FragmentC (&weights)[kCount],
                                                      const uint4* other) {
#pragma unroll
    for (int n = 0; n < kCount; n += 2) {
      const FragmentA a = as_operand<Format>(weights[n], weights[n + 1]);
#pragma unroll
      for (int piece = 0; piece < kPieces; piece += 2) {
        const FragmentsB b = load_b_transposed(block_at(other + 8 * n * kPieces + piece / 8 * 8, piece % 8));
        mma<Format>(sums[piece], a, b.left);
        mma<Format>(sums[piece + 1], a, b.right);
      }
    }
  }

  // Values `col` and `col + 1` of a token. `col` is even and below head_dim.
  __device__ __forceinline__ static void store_pair(const HeadRows& to, int token, int col, float first,
                                                    float second) {
    uint16_t* pair = static_cast<uint16_t*>(to.values.data) + to.origin + token * to.stride + col;
    *reinterpret_cast<uint32_t*>(pair) = encode_pair<Format>(first, second);
  }

  __device__ __forceinline__ static Pack load_pack(Array values, int64_t index, int /*count*/) {
    return load_as<Format>(values.data, index, kPack);
  }

  // Off by about 2e-7, which a cap of 50 makes 1e-5 of a probability: far below its rounding.
  __device__ __forceinline__ static float tanh(float x) { return 1 - __fdividef(2, __expf(2 * x) + 1); }

 private:
  __device__ __forceinline__ static auto block_at(const uint4* rows, int piece) {
    return [=](int i, int j) { return rows + swizzled<kPieces>(i, piece + j / 8); };
  }
};

// Tiles hold fp32, whatever the type in memory, and any alignment and head size will do.
template <int kHeadWidth>
struct PlainCores {
  static constexpr int kWidth = kHeadWidth;
  static constexpr int kStep = 16;
  static constexpr int kPieces = kWidth / 4;

  __device__ __forceinline__ static void fetch(uint4* tile, int rows, const HeadRows& from, int first,
                                               int end) {
    for_tile_packs<kWidth>(rows, [&](int row, int col) {
      const int token = first + row;
      const int count = token >= 0 && token < end ? pack_size(col, from.head_dim) : 0;
      const Pack p =
          count > 0 ? load_pack(from.values, from.origin + token * from.stride + col, count) : Pack{};
      auto* pieces = reinterpret_cast<float4*>(tile);
      pieces[swizzled<kPieces>(row, col / 4)] = {p[0], p[1], p[2], p[3]};
      pieces[swizzled<kPieces>(row, col / 4 + 1)] = {p[4], p[5], p[6], p[7]};
    });
  }

  template <int kCount>
  __device__ __forceinline__ static void add_dots(FragmentC (&dots)[kCount], const uint4* own,
                                                  const uint4* other) {
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece) {
      const auto read_piece = [piece](const uint4* tile, int row) {
        return reinterpret_cast<const float4*>(tile)[swizzled<kPieces>(row, piece)];
      };
      const float4 upper = read_piece(own, fragment_row(0));
      const float4 lower = read_piece(own, fragment_row(2));
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) {
        const float4 b = read_piece(other + i / 2 * 8 * kPieces, fragment_col(i % 2));
        dots[i / 2][i % 2] = add_dot(dots[i / 2][i % 2], upper, b);
        dots[i / 2][i % 2 + 2] = add_dot(dots[i / 2][i % 2 + 2], lower, b);
      }
    }
  }

  // A row's weights are spread over four lanes, which take turns to lend theirs.
  template <int kCount>
  __device__ __forceinline__ static void add_weighted(FragmentC (&sums)[kWidth / 8],
                                                      const FragmentC (&weights)[kCount],
                                                      const uint4* other) {
    static_assert(kCount == 2);
    const int col = fragment_col(0);
#pragma unroll 1
    for (int turn = 0; turn < 16; ++turn) {
      const int distance = turn / 4;
      const bool right = turn / 2 % 2 != 0;
      const bool odd = turn % 2 != 0;
      const auto borrow = [&](int i) {
        const float of_left = odd ? weights[0][i + 1] : weights[0][i];
        const float of_right = odd ? weights[1][i + 1] : weights[1][i];
        return __shfl_xor_sync(kAllLanes, right ? of_right : of_left, distance);
      };
      const float upper = borrow(0);
      const float lower = borrow(2);
      const int row = (right ? 8 : 0) + (col ^ 2 * distance) + (odd ? 1 : 0);
#pragma unroll
      for (int n = 0; n < kWidth / 8; ++n) {
        const uint4* piece = other + n / 4 * 8 + swizzled<kPieces>(row, n % 4 * 2 + col / 4);
        const float2 b = reinterpret_cast<const float2*>(piece)[col / 2 % 2];
        sums[n] = {{fmaf(upper, b.x, sums[n][0]), fmaf(upper, b.y, sums[n][1]), fmaf(lower, b.x, sums[n][2]),
                    fmaf(lower, b.y, sums[n][3])}};
      }
    }
  }

  __device__ __forceinline__ static void store_pair(const HeadRows& to, int token, int col, float first,
                                                    float second) {
    const int64_t index = to.origin + token * to.stride + col;
    const bool both = col + 1 < to.head_dim;
    if (to.values.type == Type::fp32) {
      float* pair = static_cast<float*>(to.values.data) + index;
      pair[0] = first;
      if (both) pair[1] = second;
    } else {
      const uint32_t bits =
          to.values.type == Type::bf16 ? encode_pair<Bf16>(first, second) : encode_pair<Fp16>(first, second);
      uint16_t* pair = static_cast<uint16_t*>(to.values.data) + index;
      pair[0] = static_cast<uint16_t>(bits);
      if (both) pair[1] = static_cast<uint16_t>(bits >> 16);
    }
  }

  __device__ __forceinline__ static Pack load_pack(Array values, int64_t index, int count) {
    return values.type == Type::fp16 ? load_as<Fp16>(values.data, index, count) : load(values, index, count);
  }

  __device__ __forceinline__ static float tanh(float x) { return tanhf(x); }

 private:
  __device__ __forceinline__ static float add_dot(float sum, float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
  }
};

// Calls visit(Cores{}) with the narrowest that fit the problem.
template <typename Visit>
void with_cores(const AttentionProblem& problem, Visit visit) {
  const auto with_width = [&]<int kWidth>() {
    if (!problem.tensor_cores) return visit(PlainCores<kWidth>{});
    if (problem.q.values.type == Type::bf16) return visit(TensorCores<Bf16, kWidth>{});
    visit(TensorCores<Fp16, kWidth>{});
  };
  if (problem.head_dim <= 16) return with_width.template operator()<16>();
  if (problem.head_dim <= 64) return with_width.template operator()<64>();
  if (problem.head_dim <= 128) return with_width.template operator()<128>();
  with_width.template operator()<AttentionProblem::kWidestHead>();
}

}  // namespace upcast::kernels::cuda
