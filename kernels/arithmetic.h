// Ceiling division and rounding up, for counts that are not negative. nvcc compiles this file, so it includes
// nothing of ATen.
#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>

namespace upcast::kernels {

// How many pieces of `size` hold `count`.
C10_HOST_DEVICE constexpr int64_t divide_up(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

// The least multiple of `size` that holds `count`.
C10_HOST_DEVICE constexpr int64_t round_up(int64_t count, int64_t size) {
  return divide_up(count, size) * size;
}

}  // namespace upcast::kernels
