#include <ATen/ops/empty.h>

#include "kernels/cuda/matrix_args.h"
#include "kernels/cuda/operations.h"

namespace upcast::kernels::cuda {

void widen(const Matrix& matrix, const at::Tensor& out) {
  TORCH_CHECK(out.numel() == matrix.rows * matrix.cols && out.element_size() >= 2, "Cannot widen a ",
              matrix.rows, " x ", matrix.cols, " matrix into ", out.scalar_type(), out.sizes(), ".");
  launch(WidenArgs{.source = source(matrix), .out = array(out)});
}

at::Tensor widen_add_round(const Matrix& base, const at::Tensor& delta, const Rounding& rounding) {
  at::Tensor out = at::empty({base.rows, base.cols}, base.data.options().dtype(rounding.dtype));
  const at::Tensor dense_delta = delta.defined() ? delta.contiguous() : delta;
  launch(MergeArgs{.source = source(base),
                   .delta = floats(dense_delta),
                   .out = array(out),
                   .format = float_format(rounding.dtype),
                   .stochastic = rounding.stochastic_key && rounding.dtype != at::kFloat,
                   .key = rounding.stochastic_key.value_or(0)});
  return out;
}

}  // namespace upcast::kernels::cuda
