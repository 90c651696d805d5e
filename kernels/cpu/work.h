// What the operations share: views of tensors, scratch memory and the dealing of work to threads.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/FunctionRef.h>

#include "kernels/cpu/simd.h"

namespace upcast::kernels::cpu {

constexpr int64_t divide_up(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}
constexpr int64_t round_up(int64_t count, int64_t size) {
  return divide_up(count, size) * size;
}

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

// Calls body(begin, end) on equal shares of `count` items, on one thread if `width` elements each are too
// few.
void for_each_share(int64_t count, int64_t width, c10::function_ref<void(int64_t, int64_t)> body);

// Calls body(task) for every task. Threads take them in order as they become free.
void for_each_task(int64_t count, c10::function_ref<void(int64_t)> body);

}  // namespace upcast::kernels::cpu
