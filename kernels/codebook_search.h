// Nearest-code search in a codebook of kernels/codebooks.h, with the same result on the host and on a GPU.
// nvcc compiles this file, so it includes no ATen. Its callers are built without fused multiply-adds.
#pragma once

#include <c10/macros/Macros.h>

#include <cmath>

namespace upcast::kernels {

// Binary search among `Size` ascending values, a power of two. A tie goes down, and a NaN gets code 0.
template <int Size>
C10_HOST_DEVICE int nearest_code(const float* codebook, float x) {
  int code = 0;
  for (int step = Size / 2; step > 0; step /= 2) {
    if ((codebook[code + step - 1] + codebook[code + step]) / 2 < x) code += step;
  }
  return code;
}

// For double quantisation. Like bitsandbytes on a CPU, it first snaps `x` to one of 65536 evenly spaced
// points in [-1, 1].
C10_HOST_DEVICE inline int tabled_dynamic_code(const float* codebook, float x) {
  const float clamped = x < -1 ? -1.0F : x > 1 ? 1.0F : x;
  const float point = floorf((clamped + 1) * 0.5F * 65535 + 0.5F);
  return nearest_code<256>(codebook, -1 + 2 * point / 65535);
}

}  // namespace upcast::kernels
