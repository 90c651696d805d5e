// What a model computes and what its modules are called, with no weights. Module names are transformers' own,
// because adapters address modules by them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/activation.h"

namespace upcast {

struct RopeSpec {
  std::vector<float> frequencies;  // one per pair of channels that turns
  float magnitude = 1;             // YaRN scales cos and sin
};

struct AttentionLayerSpec {
  std::vector<std::string> inputs;  // Q, K and V, or one module that yields all three
  std::string output;
  bool input_bias = false;
  bool output_bias = false;
  std::string query_norm;  // empty: none
  std::string key_norm;
  bool norms_span_heads = false;  // otherwise each head is normalised alone
  std::optional<size_t> rope;     // into ModelSpec::ropes
  float scale = 1;
  bool causal = true;
  bool cross = false;  // keys and values come from the encoder
  int64_t window = 0;
  float softcap = 0;
};

struct FeedForwardSpec {
  std::vector<std::string> inputs;  // gate and up, or a single ungated one
  std::string output;
  int64_t width = 0;
  bool bias = false;
};

struct ExpertsSpec {
  std::string module;       // in memory, such as model.layers.0.mlp; adapters use this name
  std::string file_module;  // in files that have a tensor per expert
  std::string file_gate;
  std::string file_up;
  std::string file_down;
  int64_t count = 0;
  int64_t chosen = 0;  // per token
  int64_t width = 0;
  bool sigmoid = false;  // scores are sigmoids and a stored bias steers the choice; otherwise a softmax
  bool renormalise = true;
};

// x = after_sum(x + after_branch(branch(before(x)))), where a norm without a name is left out.
struct SublayerSpec {
  std::variant<AttentionLayerSpec, FeedForwardSpec, ExpertsSpec> branch;
  std::string before;
  std::string after_branch;
  std::string after_sum;
};

struct BlockSpec {
  std::string name;
  std::vector<SublayerSpec> sublayers;
};

// An encoder or a decoder. A module without a name is left out.
struct StackSpec {
  std::string embedding;
  std::string project_in;
  std::string positions;      // a learned table, added to the embeddings
  std::string relative_bias;  // T5's table of attention biases
  std::vector<BlockSpec> blocks;
  std::string final_norm;
  std::string project_out;
};

struct NormSpec {
  bool centered = false;  // LayerNorm, which also has a bias
  bool affine = true;
  float eps = 0;
  float gain_offset = 0;  // Gemma stores its gains minus 1
};

struct ModelSpec {
  std::string type;  // config.json's model_type
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t table_width = 0;  // differs from `hidden` only with project_in and project_out
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  kernels::Activation activation = kernels::Activation::silu;
  NormSpec norm;
  bool transposed_projections = false;
  std::vector<RopeSpec> ropes;

  std::string table;  // the module whose weight is the embedding in the files
  std::string head = "lm_head";
  bool tied = false;
  std::optional<int64_t> padding_row;  // its lookups give no gradient
  float embedding_scale = 1;
  float head_input_scale = 1;
  float logit_softcap = 0;

  int64_t position_rows = 0;
  int64_t position_offset = 0;
  int64_t relative_buckets = 0;
  int64_t relative_max_distance = 0;
  int64_t decoder_start_token = 0;
  int64_t decoder_pad_token = 0;  // stands for an ignored label in the decoder's input

  std::optional<StackSpec> encoder;
  StackSpec decoder;

  // In the order in which they run.
  std::vector<const StackSpec*> stacks() const;
  int64_t experts() const;  // in each layer that has any
};

// How many weights the products of a block have.
int64_t block_weights(const ModelSpec& spec, const BlockSpec& block);

}  // namespace upcast
