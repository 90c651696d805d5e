// Mixture-of-experts routing: top-k selection, permuting tokens into expert order (dispatch), and the
// weighted sum of the experts' outputs (combine). A slot is one of a token's k choices. Counts stay on the
// device, and every sum has a fixed order.
#pragma once

#include <ATen/core/Tensor.h>

namespace upcast::kernels {

struct RoutingSpec {
  int64_t chosen = 0;    // experts per token
  bool sigmoid = false;  // how logits become scores; otherwise a softmax
  bool renormalise = true;
  at::Tensor bias;  // [experts] of any float dtype, added to the scores for choosing alone; may be undefined
  // The experts form equal groups, and a token chooses only from its best few. A group counts as the sum of
  // its two best scores, with their biases.
  int64_t groups = 1;
  int64_t kept_groups = 1;
  // The weights are multiplied by `scale` after renormalising, and each by its expert's entry of `scales`,
  // which is like `bias`.
  float scale = 1;
  at::Tensor scales;
};

inline constexpr int64_t kMostRoutingGroups = 32;

struct Routing {
  at::Tensor scores;   // fp32 [tokens, experts]
  at::Tensor choices;  // int32 [tokens, chosen], best first. A NaN score counts as the best
  at::Tensor weights;  // fp32 [tokens, chosen]
  at::Tensor places;   // int32 [tokens, chosen]: each slot's row once slots are sorted, stably, by expert
  at::Tensor ends;     // int32 [experts]: where each expert's rows end
};

// Top-k over `logits`, contiguous fp32 [tokens, experts]. If `load` (fp32 [experts]) is defined, each
// expert's count of slots is added to it.
using Route = Routing(const at::Tensor& logits, const RoutingSpec& spec, const at::Tensor& load);

// From a row per token to a row per slot, in sorted order. `spare` is as in AttentionSpec. It reads only
// `places`, as does an unweighted Combine, so with one slot a token the two permute rows and undo that.
using Dispatch = at::Tensor(const at::Tensor& x, const Routing& routing, int64_t spare);

// From sorted rows to a row per token, in their dtype: the sum of its slots' rows, each times its weight if
// `weighted`, plus `addend` (fp32, or undefined). Unweighted, it is the backward of Dispatch.
using Combine = at::Tensor(const at::Tensor& rows, const Routing& routing, bool weighted,
                           const at::Tensor& addend);

struct RoutingGradients {
  at::Tensor rows;     // sorted, in the dtype of `d_out`
  at::Tensor logits;   // fp32 [tokens, experts]
  at::Tensor weights;  // fp32 [tokens, chosen]
};

// The backward of the weighted Combine of `rows`, and of Route.
using CombineBackward = RoutingGradients(const at::Tensor& d_out, const at::Tensor& rows,
                                         const Routing& routing, const RoutingSpec& spec, int64_t spare);

}  // namespace upcast::kernels
