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

// A matrix of 32-bit words with any strides.
struct View {
  float* data = nullptr;
  int64_t stride = 0;
  int64_t col_stride = 1;

  View t() const { return {data, col_stride, stride}; }
  View from(int64_t row) const { return {data + row * stride, stride, col_stride}; }
  float* operator[](int64_t row) const { return data + row * stride; }
  Rows rows() const { return {data, stride}; }
};

// A GEMM that fits the cache: out [m, n] = alpha a [m, words] b [words, n], or += with `accumulate`. The rows
// of b are dense, and padded to whole vectors. `pairs` is as in BlockProduct.
void multiply_views(View out, View a, View b, int64_t m, int64_t words, int64_t n, float alpha,
                    bool accumulate, bool pairs = false);

// One example's tokens, and one head of them.
struct Place {
  Place(const Segments& segments, int64_t example, int64_t head_index)
      : first(segments.offsets[example]), count(segments.offsets[example + 1] - first), head(head_index) {}

  Rows in(const at::Tensor& tensor) const { return rows_of(tensor).at(first, head * tensor.size(2)); }

  int64_t first;
  int64_t count;
  int64_t head;
};

// Adds up `shares`, fp32 [heads, tokens, dim], over the heads of each group, into `out`: [tokens, groups,
// dim].
void sum_over_group(const at::Tensor& shares, const at::Tensor& out);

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
