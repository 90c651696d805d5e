// Activations whose rows are padded with spare columns. On a GPU, LoRA is fused into the frozen GEMM along
// its K dimension, as [x, x A^T] [W, B]^T. Whatever produces `x` leaves room after each token for x A^T, so
// that the concatenation needs no copy.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

namespace upcast::kernels {

// Spare columns come in multiples of this, which keeps rows on whole cache lines.
inline constexpr int64_t kSpareMultiple = 64;

// Uninitialised [tokens, width], in a buffer of its own whose rows are `spare` values longer.
inline at::Tensor empty_rows(int64_t tokens, int64_t width, int64_t spare, const at::TensorOptions& options) {
  const at::Tensor whole = at::empty({tokens, width + spare}, options);
  return spare == 0 ? whole : whole.narrow(1, 0, width);
}

// How many values follow each row of a tensor from empty_rows(), or of a reshaped view of one. 0 for most
// other tensors, but the leading columns of a wider tensor look the same.
inline int64_t spare_after(const at::Tensor& rows) {
  if (rows.numel() == 0 || rows.storage_offset() != 0) return 0;
  const int64_t pitch = static_cast<int64_t>(rows.storage().nbytes()) / rows.element_size() / rows.size(0);
  return pitch == rows.stride(0) ? pitch - rows.numel() / rows.size(0) : 0;
}

}  // namespace upcast::kernels
