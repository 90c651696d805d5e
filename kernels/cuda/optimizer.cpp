#include <ATen/ops/empty.h>

#include "kernels/cuda/operations.h"
#include "kernels/cuda/optimizer_args.h"

namespace upcast::kernels::cuda {

at::Tensor sum_of_squares(const at::Tensor& values) {
  const at::Tensor partials = at::empty({SumOfSquaresArgs::kPartials}, values.options().dtype(at::kDouble));
  at::Tensor result = at::empty({1}, partials.options());
  launch(SumOfSquaresArgs{.values = floats(values),
                          .size = values.numel(),
                          .partials = partials.data_ptr<double>(),
                          .result = result.data_ptr<double>()});
  return result;
}

void adamw(const at::Tensor& values, const at::Tensor& gradients, const Moment& first, const Moment& second,
           const AdamStep& step) {
  static_assert(AdamArgs::kBlock == kMomentBlock);
  const bool coded = first.scales.defined();
  TORCH_CHECK(!coded || values.numel() % kMomentBlock == 0, "8-bit moments come in whole blocks of ",
              kMomentBlock, ", but there are ", values.numel(), " values.");
  const at::ScalarType dtype = coded ? at::kByte : at::kFloat;
  launch(AdamArgs{.values = floats(values),
                  .gradients = floats(gradients),
                  .first = {address(first.data, dtype), floats(first.scales)},
                  .second = {address(second.data, dtype), floats(second.scales)},
                  .codebooks = coded ? codebooks() : nullptr,
                  .size = values.numel(),
                  .coefficients = adam_coefficients(step)});
}

}  // namespace upcast::kernels::cuda
