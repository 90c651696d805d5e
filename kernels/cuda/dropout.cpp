#include <ATen/ops/empty.h>

#include "kernels/cuda/dropout_args.h"
#include "kernels/cuda/operations.h"

namespace upcast::kernels::cuda {

at::Tensor dropout(const at::Tensor& x, const at::Tensor& token_keys, uint64_t key, float probability) {
  at::Tensor out = at::empty(x.sizes(), x.options());
  const at::Tensor dense_keys = token_keys.contiguous();
  launch(DropoutArgs{.narrow = activation_rows(x),
                     .copies = activation_rows(out),
                     .token_keys = longs(dense_keys),
                     .tokens = x.size(0),
                     .width = x.size(1),
                     .probability = probability,
                     .keys = {key},
                     .count = 1});
  return out;
}

}  // namespace upcast::kernels::cuda
