// Reads a pack of any stored matrix as fp32.
#pragma once

#include "kernels/cuda/device.cuh"

namespace upcast::kernels::cuda {

__device__ __forceinline__ Pack load_any(Array array, int64_t index, int count) {
  if (array.type == Type::fp16) return load_as<Fp16>(array.data, index, count);
  if (array.type == Type::e4m3) return load_as<E4m3>(array.data, index, count);
  if (array.type == Type::e5m2) return load_as<E5m2>(array.data, index, count);
  return load(array, index, count);
}

__device__ __forceinline__ void store_wide(Array array, int64_t index, int count, const Pack& pack) {
  if (array.type == Type::fp16) return store_as<Fp16>(array.data, index, count, pack);
  store(array, index, count, pack);
}

// Single values in fp32, bf16 or fp16.
__device__ __forceinline__ float load_one(Array array, int64_t index) {
  if (array.type == Type::fp32) return static_cast<const float*>(array.data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(array.data)[index];
  return array.type == Type::bf16 ? Bf16::decode(bits) : Fp16::decode(bits);
}

__device__ __forceinline__ void store_one(Array array, int64_t index, float value) {
  if (array.type == Type::fp32) {
    static_cast<float*>(array.data)[index] = value;
  } else {
    static_cast<uint16_t*>(array.data)[index] =
        array.type == Type::bf16 ? Bf16::encode(value) : Fp16::encode(value);
  }
}

// A pack of a norm's weights, in fp32, bf16 or fp16.
__device__ __forceinline__ Pack load_wide(Array array, int64_t index, int count) {
  return array.type == Type::fp16 ? load_as<Fp16>(array.data, index, count) : load(array, index, count);
}

__device__ __forceinline__ Pack load(Gain gain, int64_t index, int count) {
  const bool present = gain.values.data != nullptr;
  Pack pack = present ? load_wide(gain.values, index, count) : Pack{};
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack[i] += present ? gain.offset : 1.0F + gain.offset;
  return pack;
}

// The codes from number `first` on, which may be odd.
__device__ __forceinline__ Pack load_nf4(const Source& source, int64_t first, int count) {
  const uint8_t* bytes = source.codes + first / 2;
  const float* codebook = source.codebooks->nf4;
  Pack pack;
  if (count == kPack && first % 2 == 0 && reinterpret_cast<uintptr_t>(bytes) % 4 == 0) {
    const uint32_t word = *reinterpret_cast<const uint32_t*>(bytes);
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack[i] = codebook[word >> 4 * (i ^ 1) & 15U];
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const int nibble = static_cast<int>(first % 2) + i;
      pack[i] = i < count ? codebook[bytes[nibble / 2] >> (nibble % 2 == 0 ? 4 : 0) & 15] : 0.0F;
    }
  }
  return pack;
}

__device__ __forceinline__ float block_scale(const Source& source, int64_t block) {
  if (source.scale_codes == nullptr) return source.scales[block];
  // Rounded twice, as in bitsandbytes: the build forbids fused multiply-adds.
  return source.codebooks->dynamic_signed[source.scale_codes[block]] * source.nested[block / 256] +
         *source.nested_offset;
}

__device__ __forceinline__ float group_scale(const Source& source, int64_t group) {
  const Array& scales = source.group_scales;
  if (scales.type != Type::e4m3 && scales.type != Type::e8m0) return load_one(scales, group);
  const uint8_t bits = static_cast<const uint8_t*>(scales.data)[group];
  if (scales.type == Type::e4m3) return E4m3::decode(bits) * source.nested[0] / source.nested[1];
  // 2^(bits - 127). The lowest is subnormal, and the highest stands for NaN.
  return same_bits<float>(bits == 0 ? 0x400000U : bits == 0xFF ? 0x7FC00000U : uint32_t{bits} << 23);
}

// A whole pack, which lies in one group.
__device__ __forceinline__ Pack decode_grouped(const Source& source, int64_t first) {
  const uint8_t* bytes = source.codes + first / 2;
  uint32_t word = 0;
  if (reinterpret_cast<uintptr_t>(bytes) % 4 == 0) {
    word = *reinterpret_cast<const uint32_t*>(bytes);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) word |= uint32_t{bytes[i]} << 8 * i;
  }
  const float scale = group_scale(source, first / source.block_cols);
  Pack pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const uint32_t code = word >> 4 * i & 15U;
    // E2M1's fields, at the low end of fp16's exponent, read as its value over 2^14.
    const float e2m1 = Fp16::decode(static_cast<uint16_t>((code & 8U) << 12 | (code & 7U) << 9)) * 0x1p14F;
    pack[i] = (source.integer_codes ? static_cast<float>(code) - 8.0F : e2m1) * scale;
  }
  return pack;
}

// `col` is a multiple of kPack, and `count` is at least 1. Values past it are zero, unless a scale is not
// finite.
__device__ __forceinline__ Pack decode(const Source& source, int64_t row, int64_t col, int count) {
  const int64_t index = row * source.stride + col;
  if (source.group_scales.data != nullptr) return decode_grouped(source, index);
  const bool nf4 = source.codes != nullptr;
  Pack pack = nf4 ? load_nf4(source, index, count) : load_any(source.values, index, count);
  if (source.block_cols == 0) return pack;

  // NF4's blocks run over the flattened matrix; the others tile it.
  const int64_t position = nf4 ? index : col;
  int64_t block = position / source.block_cols;
  int64_t block_end = (block + 1) * source.block_cols - position;  // counted from this pack
  if (!nf4) block += row / source.block_rows * source.scale_stride;
  float scale = block_scale(source, block);
  if (block_end >= count) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack[i] *= scale;
    return pack;
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i == block_end && i < count) {
      scale = block_scale(source, ++block);
      block_end += source.block_cols;
    }
    pack[i] *= scale;
  }
  return pack;
}

}  // namespace upcast::kernels::cuda
