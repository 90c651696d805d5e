#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "kernels/cpu/cpu.h"

namespace upcast::kernels::cpu {

// It touches only the rows that lie in the slice, which matters for a wide table in many slices.
at::Tensor look_up(const Matrix& slice, int64_t first_row, const at::Tensor& ids, const at::Tensor& partial) {
  at::Tensor table = slice.data;
  if (table.element_size() == 1) {
    table = at::empty({slice.rows, slice.cols}, at::kFloat);
    widen(slice, table);
  }
  const at::Tensor wanted = ids - first_row;
  const at::Tensor inside = ((wanted >= 0) & (wanted < slice.rows)).nonzero().flatten();
  at::Tensor out = partial.defined() ? partial : at::zeros({ids.size(0), slice.cols}, at::kFloat);
  return out.index_copy_(0, inside, table.index_select(0, wanted.index_select(0, inside)).to(at::kFloat));
}

}  // namespace upcast::kernels::cpu
