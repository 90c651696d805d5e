// Chunked cross-entropy: the softmax of one chunk of logits, in place, so that the full [tokens, vocabulary]
// logits never exist. head.h combines the chunks into the log-sum-exp and the loss.
#pragma once

#include <ATen/core/Tensor.h>

namespace upcast::kernels {

// `logits` is [tokens, width] with any stride between tokens, fp32 or bf16: all of the vocabulary, or a
// slice. `targets` is int64 [tokens], counted from the slice's first column; one outside [0, width) lies in
// another slice.
//
// With z = softcap * tanh(logit / softcap), or the logit itself if softcap is 0, and m the row's largest z,
// each logit becomes exp(z - m) * dz/dlogit, and the target's becomes 0. Leaving the target out keeps the
// gradient exact when its probability is close to 1.
//
// Returns the terms of the log-sum-exp, fp32 [tokens, 3]: m, the sum of exp(z - m) over all columns but the
// target's, and the target's z (0 if it lies in another slice). A NaN or +inf logit makes the row's sum NaN.
using SoftmaxChunk = at::Tensor(const at::Tensor& logits, const at::Tensor& targets, float softcap);

}  // namespace upcast::kernels
