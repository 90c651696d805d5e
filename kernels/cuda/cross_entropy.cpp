#include <ATen/ops/empty.h>

#include "kernels/cuda/cross_entropy_args.h"
#include "kernels/cuda/operations.h"

namespace upcast::kernels::cuda {

at::Tensor softmax_chunk(const at::Tensor& logits, const at::Tensor& targets, float softcap) {
  at::Tensor result = at::empty({logits.size(0), 3}, logits.options().dtype(at::kFloat));
  const at::Tensor dense_targets = targets.contiguous();
  launch(SoftmaxArgs{.logits = activation_rows(logits),
                     .targets = longs(dense_targets),
                     .result = floats(result),
                     .tokens = logits.size(0),
                     .width = logits.size(1),
                     .softcap = softcap});
  return result;
}

}  // namespace upcast::kernels::cuda
