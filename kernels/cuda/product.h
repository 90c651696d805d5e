// What the files that make up the linear operation share. Weights are tensors [experts, rows, cols], with one
// expert in a dense layer, whose `ends` are undefined.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/product_args.h"

namespace upcast::kernels::cuda {

using Parts = std::span<const Matrix>;

inline constexpr int64_t kAlignedValues = 8;  // 16 bytes of bf16

// call() if the context takes the shortcut. Undefined if it does not, or if
// the library refuses these operands.
template <typename Call>
at::Tensor through(Context& context, Shortcut shortcut, const Call& call) {
  if (!context.takes(shortcut)) return {};
  try {
    return call();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    context.refuse(shortcut, error.what_without_backtrace());
    return {};
  }
}

// What a context keeps for the length of a visit.
enum class Prepared { weights, weights_fp16, factors, fp8_rows, fp8_blocks };

inline Context::VisitKey visit_key(Parts parts, Prepared what, Direction direction = Direction::forward) {
  return {parts.front().data.const_data_ptr(), parts.size(),
          2 * static_cast<int>(what) + static_cast<int>(direction)};
}

// product_stack.cpp

// A matrix, or one for each expert, with any strides.
Strided strided(const at::Tensor& matrices);

// W [experts, out, in] and its spare room as a view, if the parts have the dtype already and lie evenly in
// one buffer.
at::Tensor stacked_in_place(const Linear& linear, at::ScalarType dtype);

// Uninitialised [experts, out + spare, in + spare], oriented so that widening into it writes whole rows.
at::Tensor empty_stack(const Linear& linear, at::ScalarType dtype, int64_t spare);

// Widens the parts into the first rows and columns of `weights`, unless that
// is undefined, and writes `factors`.
void stack(const Linear& linear, const at::Tensor& weights, const LowRankPair& factors = {});

// W [experts, out, in] in `dtype`: in place, or widened once for this visit.
at::Tensor stacked(Context& context, const Linear& linear, at::ScalarType dtype);

// product_gemm.cpp

// out = a b, or out += a b, for `b` [experts, depth, width]. The dtypes are those of DenseProduct, or fp16
// operands with an fp32 result.
void multiply(Context& context, const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
              const at::Tensor& ends, bool accumulate);

// out += bias, unless that is undefined. With `ends`, it has a row for each expert.
at::Tensor with_bias(at::Tensor out, const at::Tensor& bias, const at::Tensor& ends);

// a b + bias, in a new tensor of their dtype. It has `spare` columns unless there are experts or a bias.
at::Tensor product(Context& context, const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends,
                   const at::Tensor& bias, int64_t spare);

// gradient += alpha a^T b, over each expert's rows. `gradient` is fp32, and has no dimension for one expert.
void add_outer_product(Context& context, const at::Tensor& gradient, const at::Tensor& a, const at::Tensor& b,
                       const at::Tensor& ends, float alpha);

// product_fp8.cpp
at::Tensor fp8_product(Context& context, const at::Tensor& x, Parts parts, Direction direction);

// product.cpp

// The right-hand side [experts, depth, width] from W [experts, out, in].
inline at::Tensor oriented(const at::Tensor& weights, Direction direction) {
  return direction == Direction::forward ? weights.mT() : weights;
}

// FrozenProduct for the parts, the experts and, in forward, the bias of `linear`. The extras' `b` may have a
// dimension of experts. The result has `spare` columns where that is free.
at::Tensor base_product(Context& context, const at::Tensor& x, const Linear& linear, Direction direction,
                        std::span<const ExtraDepth> extras, int64_t spare);

}  // namespace upcast::kernels::cuda
