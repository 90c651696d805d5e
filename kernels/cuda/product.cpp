// The GEMM with frozen weights, in each compute type. Scratch comes from LibTorch's caching allocator, which
// hands the same memory to the next GEMM on the stream without a call to the driver.
#include <ATen/ops/empty.h>

#include "kernels/cuda/product.h"
#include "kernels/cuda/scaling_args.h"
#include "kernels/reference/reference.h"
#include "kernels/spare.h"

namespace upcast::kernels::cuda {
namespace {

at::Tensor fp16_product(Context& context, const at::Tensor& x, const Linear& linear, Direction direction) {
  const at::Tensor weights = oriented(stacked(context, linear, at::kHalf), direction);
  const at::Tensor left = at::empty(x.sizes(), x.options().dtype(at::kHalf));
  const at::Tensor inverse_scales = at::empty({x.size(0)}, x.options());
  launch(QuantiseRowsArgs{.source = source(Matrix::dense(x)),
                          .out = left.data_ptr(),
                          .out_rows = x.size(0),
                          .out_stride = x.size(1),
                          .inverse_scales = floats(inverse_scales),
                          .scaling = reference::fp16_scaling(direction)});
  at::Tensor out = at::empty({x.size(0), weights.size(2)}, x.options());
  multiply(context, out, left, weights, linear.ends, /*accumulate=*/false);
  launch(ScaleRowsArgs{
      .values = floats(out), .scales = floats(inverse_scales), .rows = out.size(0), .cols = out.size(1)});
  return out;
}

void add_extras(Context& context, const at::Tensor& out, std::span<const ExtraDepth> extras,
                const at::Tensor& ends, bool accumulate) {
  for (const ExtraDepth& extra : extras) {
    multiply(context, extra.within(out), extra.a, extra.b, ends, accumulate);
  }
}

}  // namespace

at::Tensor base_product(Context& context, const at::Tensor& x, const Linear& linear, Direction direction,
                        std::span<const ExtraDepth> extras, int64_t spare) {
  const bool forward = direction == Direction::forward;
  const int64_t width = product_width(linear.parts_of(0), direction);
  const int64_t depth = product_width(linear.parts_of(0), forward ? Direction::backward : Direction::forward);
  TORCH_CHECK(x.size(1) == depth && x.scalar_type() == activation_dtype(linear.compute),
              "A frozen product needs ", depth, " columns of ", activation_dtype(linear.compute),
              ", but got ", x.scalar_type(), x.sizes(), ".");
  TORCH_CHECK(linear.compute != Compute::fp8 || !linear.ends.defined(), "Experts have no fp8 product.");
  if (x.size(0) == 0) return at::empty({0, width}, x.options());
  const at::Tensor bias = forward ? linear.bias : at::Tensor();

  at::Tensor out;
  if (linear.compute == Compute::fp16 || linear.compute == Compute::fp8) {
    out = linear.compute == Compute::fp16 ? fp16_product(context, x, linear, direction)
                                          : fp8_product(context, x, linear.parts, direction);
    add_extras(context, out, extras, linear.ends, /*accumulate=*/true);
  } else {
    const at::Tensor weights = oriented(stacked(context, linear, x.scalar_type()), direction);
    if (extras.empty()) return product(context, x, weights, linear.ends, bias, spare);
    // The extras come first: added to a product that is already rounded, a small one would vanish.
    out = empty_rows(x.size(0), width, spare, x.options());
    const bool covered = extras.size() == 1 && extras.front().within(out).sizes() == out.sizes();
    if (!covered) out.zero_();
    add_extras(context, out, extras, linear.ends, /*accumulate=*/!covered);
    multiply(context, out, x, weights, linear.ends, /*accumulate=*/true);
  }
  return with_bias(out, bias, linear.ends);
}

at::Tensor frozen_product(Context& context, const at::Tensor& x, Parts parts, Direction direction,
                          Compute compute, std::span<const ExtraDepth> extras) {
  return base_product(context, x, {.parts = parts, .compute = compute}, direction, extras, 0);
}

}  // namespace upcast::kernels::cuda
