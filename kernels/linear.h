// A frozen linear layer with its LoRA terms, as one operation. With experts it is a grouped GEMM over all of
// a layer's experts and their LoRAs.
#pragma once

#include <span>

#include "kernels/product.h"

namespace upcast::kernels {

// One module's LoRA. Each tensor may be a transposed view, and with experts has a leading dimension of them.
struct LowRank {
  at::Tensor a;        // [rank, in], in the activation dtype
  at::Tensor b;        // [out, rank], likewise
  float scale = 1;     // multiplies b, which is then rounded to its dtype again
  int64_t column = 0;  // its first output column. It covers one or more whole parts
  uint64_t dropout_key = 0;
  at::Tensor d_a;  // backward adds to these two, in fp32
  at::Tensor d_b;

  int64_t rank() const { return a.size(-2); }
};

// out = x W^T + bias + the sum over the LoRAs of (dropout(x) a^T) (scale b)^T, each in its own columns.
struct Linear {
  // W, stacked from parts such as Q, K and V, as in FrozenProduct. With experts: the parts of expert 0, then
  // as many of expert 1, and so on.
  std::span<const Matrix> parts;
  Compute compute = Compute::fp32;  // with experts, not fp8
  std::span<const LowRank> loras;   // in the order of their columns
  at::Tensor bias;                  // [out] or [experts, out], in the activation dtype, or undefined
  float dropout = 0;                // as in dropout.h, under each LoRA's own key; not with experts
  at::Tensor token_keys;
  // Allows padding between the result's rows, so that each is 16-byte aligned. Fast GEMMs need that, and an
  // odd vocabulary size would prevent it.
  bool pads_rows = false;

  // With experts: the group offsets, int32 [experts] on the device. Rows are sorted by expert, and those of
  // expert e end at ends[e].
  at::Tensor ends;
  at::Tensor d_weights;  // fp32 [experts, out, in], which backward adds to; defined if the experts train

  int64_t experts() const { return ends.defined() ? ends.numel() : 1; }
  std::span<const Matrix> parts_of(int64_t expert) const {
    const size_t each = parts.size() / experts();
    return parts.subspan(expert * each, each);
  }
};

struct LinearResult {
  at::Tensor out;   // contiguous, unless `pads_rows`
  at::Tensor thin;  // [tokens, ranks]: each LoRA's dropout(x) a^T, for the same backend's backward
};

// Both directions may overwrite the spare columns (spare.h) of `x` and `d_out`, so neither may be the leading
// columns of a tensor whose other columns matter. `thin` may lie in those of `x`.
using LinearForward = LinearResult(Context& context, const at::Tensor& x, const Linear& linear);

// Returns the gradient of `x`, with any stride between tokens. If the same backend's attention gave `x` spare
// columns, the gradient has as many. `x` is read only for the gradients of weights.
using LinearBackward = at::Tensor(Context& context, const at::Tensor& d_out, const at::Tensor& x,
                                  const at::Tensor& thin, const Linear& linear);

}  // namespace upcast::kernels
