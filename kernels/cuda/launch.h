// The boundary between LibTorch and nvcc. Each of our kernels has, in its operation's NAME_args.h, a struct
// of raw device pointers and a launch() that queues it on the current stream. This file has the types that
// those share. Pointers need only the alignment of their element, sizes may be zero, and a null pointer
// stands for an undefined tensor of kernels/*.h.
#pragma once

#include <cstdint>

#include "kernels/scalar_rules.h"

struct CUstream_st;

namespace upcast::kernels::cuda {

CUstream_st* current_stream();

enum class Type { fp32, bf16, fp16, e4m3, e5m2, e8m0 };

// Values whose type is known at run time. These kernels wait for memory, so a branch that every thread takes
// alike costs nothing, and one compiled kernel serves all types.
struct Array {
  void* data = nullptr;
  Type type = Type::fp32;
};

// Activations, with any stride between tokens.
struct Rows {
  Array values;
  int64_t stride = 0;
};

// The most parts, or LoRAs, that a fused projection may have.
inline constexpr int kMostParts = 4;

// The values of kernels/codebooks.h, on the device.
struct Codebooks {
  float nf4[16];
  float dynamic_signed[256];
  float dynamic_unsigned[256];
};

// A Matrix, or rows of activations.
struct Source {
  Array values;                    // null for 4-bit codes
  const uint8_t* codes = nullptr;  // those, two a byte
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;                    // between rows; 4-bit codes have no gaps
  const float* scales = nullptr;         // one per block
  const uint8_t* scale_codes = nullptr;  // instead, with double quantisation
  const float* nested = nullptr;
  const float* nested_offset = nullptr;
  int64_t block_rows = 0;
  int64_t block_cols = 0;
  int64_t scale_stride = 0;
  const Codebooks* codebooks = nullptr;
  Array group_scales;          // set for the grouped encodings, in place of `scales`
  bool integer_codes = false;  // int4; otherwise those have E2M1
};

// A norm's gain, as in NormWeights.
struct Gain {
  Array values;
  float offset;
};

}  // namespace upcast::kernels::cuda
