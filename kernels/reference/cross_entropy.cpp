#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "kernels/reference/reference.h"

namespace upcast::kernels::reference {

at::Tensor softmax_chunk(const at::Tensor& logits, const at::Tensor& targets, float softcap) {
  const at::Tensor raw = logits.to(at::kFloat);
  const at::Tensor z = softcap > 0 ? (raw / softcap).tanh() * softcap : raw;
  const at::Tensor is_target = at::arange(logits.size(1), targets.options()) == targets.unsqueeze(1);
  const at::Tensor largest = z.amax(1, true);
  const at::Tensor weights = (z - largest).exp_().masked_fill_(is_target, 0);
  // The second term is 0, or NaN for a logit that the cap or the mask would hide.
  const at::Tensor sum = weights.sum(1, true) + raw.amax(1, true) * 0;
  at::Tensor stats = at::cat({largest, sum, z.where(is_target, 0).sum(1, true)}, 1);
  logits.copy_(softcap > 0 ? weights * (1 - (z / softcap).square()) : weights);
  return stats;
}

}  // namespace upcast::kernels::reference
