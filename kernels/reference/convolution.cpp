#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include "kernels/reference/reference.h"

namespace upcast::kernels::reference {

void convolve(const at::Tensor& out, const at::Tensor& x, const Convolution& convolution,
              Direction direction) {
  const bool forward = direction == Direction::forward;
  const at::Tensor values = x.to(at::kFloat);
  at::Tensor sum = at::zeros(x.sizes(), values.options());
  if (forward && convolution.bias.defined()) sum = sum + convolution.bias;
  for (int64_t back = 0; back < convolution.taps.size(0); ++back) {
    // The tokens that roll() brings round from the other end are masked too.
    const at::Tensor out_of_reach = (convolution.positions < back).unsqueeze(1);
    const at::Tensor moved = forward ? values.roll(back, 0).masked_fill(out_of_reach, 0)
                                     : values.masked_fill(out_of_reach, 0).roll(-back, 0);
    sum = sum + moved * convolution.taps[-1 - back];
  }
  out.copy_(sum);
}

}  // namespace upcast::kernels::reference
