// Self-attention and cross-attention, from the input projections to the output projection.
#pragma once

#include "src/model/layers/branch.h"

namespace upcast {

struct AttentionLayerSpec {
  std::vector<std::string> inputs;  // Q, K and V, or one module that yields all three
  std::string output;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  bool input_bias = false;
  bool output_bias = false;
  std::optional<NormSpec> query_norm;
  std::optional<NormSpec> key_norm;
  bool norms_span_heads = false;  // otherwise each head is normalised alone
  std::optional<size_t> rope;     // into ModelSpec::ropes
  float scale = 1;
  bool causal = true;
  bool cross = false;          // keys and values come from kEncoderOutput
  bool position_bias = false;  // kPositionBias is added to the scores
  int64_t window = 0;          // 0: no sliding window
  float softcap = 0;
};

std::unique_ptr<Branch> make_branch(Builder& builder, const AttentionLayerSpec& spec);

}  // namespace upcast
