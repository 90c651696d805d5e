// What the CPU's operations share: raw views of tensors, scratch memory and parallel loops.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/FunctionRef.h>

#include "kernels/cpu/simd.h"

namespace upcast::kernels::cpu {

// How many values are dequantised at a time: as fp32 they stay in the L1 cache.
inline constexpr int64_t kDecodeChunk = 2048;

// at::empty(), whose header would double the compile time of each file here that included it.
at::Tensor allocate(at::IntArrayRef sizes, const at::TensorOptions& options);

// The first dimension of an fp32 or bf16 tensor as rows. An undefined tensor gives an absent view.
Rows rows_of(const at::Tensor& tensor);

// The data of an fp32 tensor, or null if it is undefined.
float* floats_of(const at::Tensor& tensor);

Stored stored(const Matrix& matrix);
Stored stored(const Rows& rows);

// Aligned memory that is kept for the next call. Declare it thread_local.
class Scratch {
 public:
  // The contents are unspecified, and earlier pointers are no longer valid.
  float* floats(int64_t count);

 private:
  c10::DataPtr memory_;
  int64_t capacity_ = 0;
};

// A statically scheduled parallel for: body(begin, end) on equal shares of `count` items of `width` elements
// each. Small loops stay on one thread.
void for_each_share(int64_t count, int64_t width, c10::function_ref<void(int64_t, int64_t)> body);

// Calls body(token) for each row of `x`.
template <class Body>
void for_each_token(const at::Tensor& x, const Body& body) {
  if (x.numel() == 0) return;
  for_each_share(x.size(0), x.numel() / x.size(0), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) body(token);
  });
}

// A dynamically scheduled parallel for: threads take the tasks in order as they become free.
void for_each_task(int64_t count, c10::function_ref<void(int64_t)> body);

}  // namespace upcast::kernels::cpu
