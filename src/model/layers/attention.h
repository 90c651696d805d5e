// Self-attention and cross-attention, from the input projections to the output projection.
#pragma once

#include "src/model/layers/branch.h"

namespace upcast {

struct AttentionLayerSpec {
  // Q, K and V, or one module that yields all three. With Q and K alone, V is K before its norm.
  std::vector<std::string> inputs;
  std::string output;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  bool input_bias = false;
  bool output_bias = false;
  std::optional<NormSpec> query_norm;
  std::optional<NormSpec> key_norm;
  std::optional<NormSpec> value_norm;
  bool norms_span_heads = false;     // otherwise each head is normalised alone
  std::optional<size_t> rope;        // into ModelSpec::ropes
  std::optional<size_t> query_rope;  // where the queries' is another
  float scale = 1;
  bool causal = true;
  bool cross = false;          // keys and values come from kEncoderOutput
  bool position_bias = false;  // kPositionBias is added to the scores
  int64_t window = 0;          // 0: no sliding window
  float softcap = 0;
  std::string sinks;         // the parameter that has each head's attention sink. Empty: none
  bool output_gate = false;  // Q yields a query and a gate for each head, whose sigmoid multiplies the result
  // Names in SharedTensors. A layer that takes an earlier one's finished keys and values has only Q.
  std::string gives_keys;
  std::string takes_keys;
};

// For any layer that calls the attention kernels: notes its facts, and says what those kernels keep and need
// beside their inputs and their result.
void note_attention(Builder& builder, const AttentionLayerSpec& spec);
Footprint attention_kernel_footprint(const StagePass& pass, const AttentionLayerSpec& spec);

std::unique_ptr<Branch> make_branch(Builder& builder, const AttentionLayerSpec& spec);

}  // namespace upcast
