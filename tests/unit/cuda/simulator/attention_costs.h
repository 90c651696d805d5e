// The costs of our attention kernels, as in costs.h. FLOPs are those of the products that each one really
// does, over the pairs that the mask leaves.
#pragma once

#include "kernels/cuda/attention_args.h"
#include "tests/unit/cuda/simulator/costs.h"

namespace upcast::kernels::cuda {

// For a kernel that reads or writes so many tensors of the shapes of q and of k.
inline Cost attention_cost(const AttentionProblem& problem, int like_q, int like_k, int products) {
  const auto values = [&](const AttentionSide& side) {
    return 1.0 * side.tokens * side.heads * problem.head_dim;
  };
  return {problem.tensor_cores ? "tensor-core attention" : "CUDA-core attention",
          bytes_of(problem.q.values) * (like_q * values(problem.queries) + like_k * values(problem.keys)),
          2.0 * products * problem.pairs * problem.queries.heads * problem.head_dim,
          problem.tensor_cores ? "16-bit" : "fp32"};
}

inline Cost cost_of(const AttentionForwardArgs& args) {
  return attention_cost(args.problem, 2, 2, 2);
}

inline Cost cost_of(const QueryGradientArgs& args) {
  return attention_cost(args.problem, 4, 2, 3);
}

inline Cost cost_of(const KeyGradientArgs& args) {
  const int of_keys = args.d_k.values.data != nullptr ? 1 : 0;
  const int of_values = args.d_v.values.data != nullptr ? 1 : 0;
  return attention_cost(args.problem, 2, 1 + 2 * of_keys + of_values, 1 + 2 * of_keys + of_values);
}

// Two products, of which half is not used.
inline Cost cost_of(const BiasGradientArgs& args) {
  return attention_cost(args.problem, 2, 2, 4);
}

inline Cost cost_of(const SinkArgs& args) {
  return {"sinks", (2 * bytes_of(args.out.values) * args.head_dim + 8) * args.tokens * args.heads};
}

inline Cost cost_of(const RaggedOffsetsArgs& args) {
  return {"ragged_offsets", (8.0 * RaggedOffsetsArgs::kStrides + 8) * args.slots};
}

}  // namespace upcast::kernels::cuda
