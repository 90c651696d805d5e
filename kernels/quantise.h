// Quantising a weight to block-scaled fp8 or NF4, as a base is loaded.
#pragma once

#include "kernels/matrix.h"

namespace upcast::kernels {

inline constexpr int64_t kNestedBlock = 256;  // double quantisation: NF4 scales per second-level scale

// Rounds `values` (contiguous [rows, cols]: fp32, bf16 or fp16) to nearest, with fresh scales, into the
// tensors of `out`, which is scaled fp8 or NF4. Every backend writes the same bits: a run may resume on
// another device, and ranks that share a matrix each quantise all of it.
//
// fp8: a block's scale maps its finite absmax to the type's largest value. Non-finite values become NaN.
// NF4: equal to bitsandbytes' on a CPU. A non-finite value makes NaN of all that share a scale with it.
using Quantise = void(const Matrix& out, const at::Tensor& values);

}  // namespace upcast::kernels
