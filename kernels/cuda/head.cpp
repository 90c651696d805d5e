#include <ATen/ops/empty.h>

#include "kernels/cuda/head_args.h"
#include "kernels/cuda/operations.h"

namespace upcast::kernels::cuda {

at::Tensor look_up(const Matrix& slice, int64_t first_row, const at::Tensor& ids, const at::Tensor& partial) {
  at::Tensor out =
      partial.defined() ? partial : at::empty({ids.numel(), slice.cols}, ids.options().dtype(at::kFloat));
  launch(LookUpArgs{.table = source(slice),
                    .first_row = first_row,
                    .ids = longs(ids),
                    .out = floats(out),
                    .tokens = ids.numel()});
  return out;
}

void fold_head_slice(const HeadSums& sums, const HeadSlice& slice) {
  launch(FoldSliceArgs{.stats = floats(sums.stats),
                       .other_rows = floats(sums.other_rows),
                       .target_row = floats(sums.target_row),
                       .table = source(slice.table),
                       .targets = longs(slice.targets),
                       .own_stats = floats(slice.stats),
                       .own_rows = activations(slice.other_rows),
                       .losses = floats(slice.losses),
                       .gradient = activations(slice.gradient),
                       .tokens = slice.targets.numel(),
                       .softcap = slice.softcap,
                       .scale = slice.scale,
                       .first = slice.first});
}

}  // namespace upcast::kernels::cuda
