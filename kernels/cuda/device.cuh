// What every kernel is built from: packs of eight values, reductions in a fixed order, and the launch.
// Nothing here needs nvcc's own syntax, so the tests compile the same source for the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "kernels/arithmetic.h"
#include "kernels/cuda/launch.h"

namespace upcast::kernels::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;
constexpr int kThreads = 256;     // per block, where each thread has one pack
constexpr int kRowThreads = 512;  // at most, where each block has one row

// A thread works on this many neighbouring values at a time: one 16-byte access of a 16-bit type.
constexpr int kPack = 8;

// Loops over a pack have a constant length and unroll, which keeps it in registers.
struct Pack {
  float values[kPack];
  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

template <typename To, typename From>
__device__ __forceinline__ To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A pack as it lies in memory. The alignment is what makes the compiler load it in whole vectors.
template <typename T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Raw {
  T items[kPack];
};

template <typename T>
__device__ __forceinline__ bool is_whole(const T* address, int count) {
  return count == kPack && reinterpret_cast<uintptr_t>(address) % alignof(Raw<T>) == 0;
}

// The first `count` items, then zeros. A short or misaligned pack is read item by item.
template <typename T>
__device__ __forceinline__ Raw<T> read(const T* from, int count) {
  if (is_whole(from, count)) return *reinterpret_cast<const Raw<T>*>(from);
  Raw<T> raw;
#pragma unroll
  for (int i = 0; i < kPack; ++i) raw.items[i] = i < count ? from[i] : T{0};
  return raw;
}

template <typename T>
__device__ __forceinline__ void write(T* to, int count, const Raw<T>& raw) {
  if (is_whole(to, count)) {
    // An intrinsic, because the compiler splits a plain vector store to share its tail with the loop below.
    using Vector = std::conditional_t<sizeof(T) == 1, uint2, uint4>;
    Vector vectors[sizeof raw / sizeof(Vector)];
    memcpy(vectors, &raw, sizeof raw);
#pragma unroll
    for (size_t i = 0; i < sizeof raw / sizeof(Vector); ++i)
      __stwb(reinterpret_cast<Vector*>(to) + i, vectors[i]);
    return;
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i < count) to[i] = raw.items[i];
  }
}

// The number formats: the type that holds their bits, and conversions that round to nearest, ties to even.
struct Fp32 {
  using Bits = float;
  __device__ static float decode(float bits) { return bits; }
  __device__ static float encode(float value) { return value; }
};

struct Bf16 {
  using Bits = uint16_t;
  __device__ static float decode(uint16_t bits) { return same_bits<float>(uint32_t{bits} << 16); }
  __device__ static uint16_t encode(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }
};

struct Fp16 {
  using Bits = uint16_t;
  __device__ static float decode(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
  __device__ static uint16_t encode(float value) { return __half_as_ushort(__float2half_rn(value)); }
};

// Both 8-bit formats decode through fp16, which every generation converts in hardware. They encode with
// saturation, and a NaN stays a NaN.
struct E4m3 {
  using Bits = uint8_t;
  __device__ static float decode(uint8_t bits) {
    const unsigned magnitude = bits & 0x7FU;
    const unsigned half = (bits & 0x80U) << 8 | (magnitude == 0x7FU ? 0x7FFFU : magnitude << 7);
    return Fp16::decode(static_cast<uint16_t>(half)) * 256.0F;  // the exponent biases are 7 and 15
  }
  __device__ static uint8_t encode(float value) {
    return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
  }
};

struct E5m2 {
  using Bits = uint8_t;
  __device__ static float decode(uint8_t bits) { return Fp16::decode(static_cast<uint16_t>(bits << 8)); }
  __device__ static uint8_t encode(float value) {
    return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E5M2);
  }
};

template <typename Format>
__device__ __forceinline__ Pack load_as(const void* data, int64_t index, int count) {
  const auto raw = read(static_cast<const typename Format::Bits*>(data) + index, count);
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack[i] = Format::decode(raw.items[i]);
  return pack;
}

template <typename Format>
__device__ __forceinline__ void store_as(void* data, int64_t index, int count, const Pack& pack) {
  Raw<typename Format::Bits> raw;
#pragma unroll
  for (int i = 0; i < kPack; ++i) raw.items[i] = Format::encode(pack[i]);
  write(static_cast<typename Format::Bits*>(data) + index, count, raw);
}

__device__ __forceinline__ Pack load(const float* data, int64_t index, int count) {
  return load_as<Fp32>(data, index, count);
}

__device__ __forceinline__ void store(float* data, int64_t index, int count, const Pack& pack) {
  store_as<Fp32>(data, index, count, pack);
}

// Activations, which are fp32 or bf16.
__device__ __forceinline__ Pack load(Array array, int64_t index, int count) {
  if (array.type == Type::bf16) return load_as<Bf16>(array.data, index, count);
  return load_as<Fp32>(array.data, index, count);
}

__device__ __forceinline__ void store(Array array, int64_t index, int count, const Pack& pack) {
  if (array.type == Type::bf16) return store_as<Bf16>(array.data, index, count, pack);
  store_as<Fp32>(array.data, index, count, pack);
}

__device__ __forceinline__ Pack load(Rows rows, int64_t row, int64_t col, int count) {
  return load(rows.values, row * rows.stride + col, count);
}

__device__ __forceinline__ void store(Rows rows, int64_t row, int64_t col, int count, const Pack& pack) {
  store(rows.values, row * rows.stride + col, count, pack);
}

// The conversion to e4m3 saturates, which would hide an infinity. This makes it a NaN.
__device__ __forceinline__ float unless_infinite(float value) {
  return value + value * 0.0F;
}

// How many values the pack that starts at `first` has, among `size`.
__device__ __forceinline__ int pack_size(int64_t first, int64_t size) {
  const int64_t left = size - first;
  return left >= kPack ? kPack : left > 0 ? static_cast<int>(left) : 0;
}

__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// One pack per thread, over a matrix. Threads past the last row get a count of zero.
struct Place {
  int64_t row;
  int64_t col;
  int count;
};

__device__ __forceinline__ Place locate(int64_t rows, int64_t cols, int64_t thread = global_thread()) {
  const int64_t packs = divide_up(cols, kPack);
  const int64_t row = thread / packs;
  const int64_t col = (thread - row * packs) * kPack;
  return {row, col, row < rows ? pack_size(col, cols) : 0};
}

constexpr int64_t blocks_for(int64_t rows, int64_t cols) {
  return divide_up(rows * divide_up(cols, kPack), kThreads);
}

// One block per row: calls visit(col, count) for this thread's packs. A thread gets the same packs on every
// pass, so it may read back what it wrote without a barrier.
template <typename Visit>
__device__ __forceinline__ void for_row_packs(int64_t cols, Visit visit) {
  for (int64_t col = threadIdx.x * kPack; col < cols; col += blockDim.x * kPack) {
    visit(col, pack_size(col, cols));
  }
}

constexpr int threads_for_row(int64_t cols) {
  const int64_t threads = divide_up(cols, kPack * kWarp) * kWarp;
  return threads < kWarp ? kWarp : threads > kRowThreads ? kRowThreads : static_cast<int>(threads);
}

struct Add {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Unlike fmaxf, keeps a NaN.
struct Max {
  __device__ float operator()(float a, float b) const { return a > b || a != a ? a : b; }
};

__device__ __forceinline__ float largest_magnitude(const Pack& pack) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) largest = Max{}(largest, fabsf(pack[i]));
  return largest;
}

// Over each group of `lanes` neighbours, a power of two. The whole warp calls it, and each lane gets its
// group's result.
template <typename T, typename Combine>
__device__ __forceinline__ T reduce_lanes(T value, Combine combine, int lanes = kWarp) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The whole block calls it, and each thread gets the result.
template <typename T, typename Combine>
__device__ __forceinline__ T reduce_block(T value, Combine combine, T identity) {
  __shared__ T of_warp[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  value = reduce_lanes(value, combine);
  __syncthreads();  // an earlier reduction may still be read
  if (lane == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return reduce_lanes(lane < blockDim.x / kWarp ? of_warp[lane] : identity, combine);
}

// A kernel that wants more shared memory than this must ask for it.
constexpr int kUsualSharedBytes = 48 << 10;

// `threads` is a multiple of the warp size. `shared_bytes` is the size of ptx::dynamic_shared_memory().
template <typename Args>
void enqueue(const char* name, void (*kernel)(Args), int64_t blocks, int threads, const Args& args,
             int shared_bytes = 0) {
  if (blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.stream = current_stream();
  config.dynamicSmemBytes = shared_bytes;
  cudaError_t status = blocks > INT32_MAX ? cudaErrorInvalidConfiguration : cudaSuccess;
  if (status == cudaSuccess && shared_bytes > kUsualSharedBytes) {
    status = cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                                  cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  }
  if (status == cudaSuccess) status = cudaLaunchKernelEx(&config, kernel, args);
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("The CUDA kernel ") + name + " did not start, with " +
                             std::to_string(blocks) + " blocks of " + std::to_string(threads) +
                             " threads: " + cudaGetErrorString(status) +
                             ". Set parallel.kernels=reference to run without Upcast's own kernels.");
  }
}

}  // namespace upcast::kernels::cuda
