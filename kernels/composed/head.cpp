// The embedding lookup and the head's online softmax, from LibTorch's operators.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>

#include "kernels/kernels.h"

namespace upcast::kernels {

at::Tensor Kernels::look_up(const Matrix& slice, int64_t first_row, const at::Tensor& ids,
                            const at::Tensor& partial) const {
  if (fused.look_up) return fused.look_up(slice, first_row, ids, partial);
  at::Tensor table = slice.data;
  if (table.element_size() == 1) {
    table = at::empty({slice.rows, slice.cols}, table.options().dtype(at::kFloat));
    widen(slice, table);
  }
  const at::Tensor wanted = ids - first_row;
  const at::Tensor nearest = wanted.clamp(0, slice.rows - 1);
  at::Tensor found = table.index_select(0, nearest).to(at::kFloat);
  return partial.defined() ? at::where((wanted == nearest).unsqueeze(1), found, partial) : found;
}

void Kernels::fold_head_slice(const HeadSums& sums, const HeadSlice& slice) const {
  if (fused.fold_head_slice) return fused.fold_head_slice(sums, slice);
  const bool has_gradient = slice.other_rows.defined();
  std::vector<at::Tensor> stats = slice.stats.split(1, 1);
  at::Tensor& largest = stats[0];
  at::Tensor& others = stats[1];
  at::Tensor& target_logit = stats[2];
  at::Tensor other_rows = slice.other_rows;
  if (!slice.first) {
    const std::vector<at::Tensor> before = sums.stats.split(1, 1);
    const at::Tensor top = before[0].maximum(largest);
    const at::Tensor earlier = (before[0] - top).exp_();
    const at::Tensor latest = (largest - top).exp_();
    largest = top;
    others = (before[1] * earlier).addcmul_(others, latest);
    target_logit = before[2] + target_logit;
    if (has_gradient) other_rows = sums.other_rows.mul_(earlier).addcmul_(other_rows, latest);
  }
  const at::Tensor target_row =
      has_gradient ? look_up(slice.table, 0, slice.targets, slice.first ? at::Tensor() : sums.target_row)
                   : at::Tensor();
  if (!slice.losses.defined()) {
    sums.stats.copy_(at::cat(stats, 1));
    if (has_gradient && slice.first) sums.other_rows.copy_(other_rows);
    if (has_gradient) sums.target_row.copy_(target_row);
    return;
  }

  // The loss is the log-sum-exp, largest + log(total), less the target's logit.
  const at::Tensor below = largest - target_logit;
  const at::Tensor total = others + below.neg().exp();
  slice.losses.copy_(total.log() + below);
  if (!has_gradient) return;
  const at::Tensor at_target =
      slice.softcap > 0 ? others * (1 - (target_logit / slice.softcap).square()) : others;
  slice.gradient.copy_(other_rows.addcmul(target_row, at_target, -1).mul_(slice.scale / total));
}

}  // namespace upcast::kernels
