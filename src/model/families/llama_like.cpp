#include "src/model/families/llama_like.h"

#include <fmt/format.h>

#include <cmath>

#include "src/model/families/rope.h"

namespace upcast::families {
namespace {

// The caller fills in the modules' names.
AttentionLayerSpec attention_sizes(const HfConfig& config, const LlamaDefaults& defaults, int64_t hidden) {
  const int64_t heads = config.size("num_attention_heads");
  const bool kv_heads_stated = config.json().contains("num_key_value_heads");
  const int64_t kv_heads =
      config.size("num_key_value_heads", kv_heads_stated ? heads : defaults.kv_heads.value_or(heads));
  if (heads % kv_heads != 0) config.refuse("num_key_value_heads", "it must divide the query heads");
  const int64_t head_dim = config.size("head_dim", defaults.head_dim.value_or(hidden / heads));
  return {.heads = heads,
          .kv_heads = kv_heads,
          .head_dim = head_dim,
          .rope = 0,
          .scale = static_cast<float>(1 / std::sqrt(head_dim))};
}

BlockSpec block_of(const LlamaLayer& layer) {
  const BranchSpec mlp = layer.experts ? BranchSpec(*layer.experts) : BranchSpec(layer.mlp);
  return {layer.name,
          {{.branches = {layer.attention},
            .before = layer.before_attention,
            .after_branch = layer.after_attention},
           {.branches = {mlp}, .before = layer.before_mlp, .after_branch = layer.after_mlp}}};
}

}  // namespace

ModelSpec llama_like(const HfConfig& config, const LlamaDefaults& defaults,
                     const std::function<void(LlamaLayer&)>& adjust) {
  ModelSpec spec;
  spec.vocabulary = config.size("vocab_size");
  spec.hidden = config.size("hidden_size");
  const AttentionLayerSpec attention = attention_sizes(config, defaults, spec.hidden);
  const kernels::Activation activation = config.activation(defaults.activation_key, defaults.activation);
  const NormSpec norm{.eps = static_cast<float>(config.number("rms_norm_eps", defaults.eps)),
                      .gain_offset = defaults.gain_offset};
  spec.table = spec.decoder.embedding = "model.embed_tokens";
  spec.tied = config.flag("tie_word_embeddings", defaults.tied);
  spec.padding_row = config.padding_row(defaults.padding_row);
  spec.decoder.final_norm = norm.named("model.norm");

  const int64_t layers = config.layer_count("num_hidden_layers", 0);
  const int64_t width = config.size("intermediate_size");
  if (!defaults.own_ropes) {
    const Json rope = rope_parameters(config, defaults.theta);
    if (rope.contains("full_attention")) config.refuse("rope_parameters", "this family has one RoPE");
    spec.ropes = {make_rope(config, rope, attention.head_dim, defaults.partial_rotation)};
  }

  for (int64_t index = 0; index < layers; ++index) {
    const std::string name = fmt::format("model.layers.{}", index);
    LlamaLayer layer{.index = index, .name = name, .any_norm = norm, .attention = attention};
    layer.attention.inputs = {name + ".self_attn.q_proj", name + ".self_attn.k_proj",
                              name + ".self_attn.v_proj"};
    layer.attention.output = name + ".self_attn.o_proj";
    layer.before_attention = layer.norm("input_layernorm");
    layer.mlp = {.inputs = {name + ".mlp.gate_proj", name + ".mlp.up_proj"},
                 .output = name + ".mlp.down_proj",
                 .width = width,
                 .activation = activation};
    layer.before_mlp = layer.norm("post_attention_layernorm");
    adjust(layer);
    spec.decoder.blocks.push_back(block_of(layer));
  }
  return spec;
}

int64_t sliding_window(const HfConfig& config, double if_absent) {
  const auto window = static_cast<int64_t>(config.nullable("sliding_window", if_absent));
  if (window < 0) config.refuse("sliding_window", "it must be positive or null");
  return window;
}

void LlamaLayer::read_attention_bias(const HfConfig& config) {
  attention.input_bias = attention.output_bias = config.flag("attention_bias", false);
}

void LlamaLayer::add_query_key_norms(bool span_heads) {
  attention.query_norm = norm("self_attn.q_norm");
  attention.key_norm = norm("self_attn.k_norm");
  attention.norms_span_heads = span_heads;
}

void LlamaLayer::read_window(const HfConfig& config, int64_t window, bool implied) {
  bool slides = implied;
  if (config.has("layer_types")) {
    const Json& types = config.json()["layer_types"];
    if (!types.is_array() || std::ssize(types) != config.size("num_hidden_layers"))
      config.refuse("layer_types", "it must have one entry per layer");
    slides = types[index] == "sliding_attention";
    if (!slides && types[index] != "full_attention")
      config.refuse("layer_types", "the supported types are full_attention and sliding_attention");
  }
  attention.window = slides ? window : 0;
}

ExpertsSpec& LlamaLayer::read_experts(const HfConfig& config, const char* width_key) {
  constexpr int64_t kMostExperts = 1 << 14;
  // transformers takes either spelling of the count.
  const char* count_key = config.has("num_local_experts") ? "num_local_experts" : "num_experts";
  experts = {.module = name + ".mlp",
             .file_module = name + ".mlp",
             .count = config.size(count_key),
             .width = config.size(width_key),
             .activation = mlp.activation,
             .router = {.chosen = config.size("num_experts_per_tok")}};
  if (experts->count > kMostExperts) config.refuse(count_key, fmt::format("the limit is {}", kMostExperts));
  if (experts->router.chosen > experts->count)
    config.refuse("num_experts_per_tok", "there are fewer experts");
  return *experts;
}

ExpertsSpec& LlamaLayer::read_block_sparse_experts(const HfConfig& config) {
  ExpertsSpec& layer = read_experts(config, "intermediate_size");
  layer.file_module = name + ".block_sparse_moe";
  layer.file_gate = "w1";
  layer.file_up = "w3";
  layer.file_down = "w2";
  return layer;
}

}  // namespace upcast::families
