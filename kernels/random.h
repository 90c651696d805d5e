// Counter-based random numbers: a pure function of a key and an index, the same on every device.
#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>

namespace upcast::kernels {

// Output `index` of the SplitMix64 generator seeded with `key`. It also derives one key from another.
C10_HOST_DEVICE constexpr uint64_t random_bits(uint64_t key, uint64_t index) {
  uint64_t z = key + (index + 1) * 0x9E3779B97F4A7C15ULL;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
  return z ^ (z >> 31);
}

// Uniform in [0, 1), from the top 24 bits.
C10_HOST_DEVICE constexpr float random_unit(uint64_t key, uint64_t index) {
  return static_cast<float>(random_bits(key, index) >> 40) * 0x1p-24F;
}

}  // namespace upcast::kernels
