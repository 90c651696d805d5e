#include "src/model/families/llama_like.h"

#include <fmt/format.h>

#include <cmath>

#include "src/model/families/rope.h"

namespace upcast::families {
namespace {

BlockSpec block_of(const LlamaLayer& layer) {
  std::vector<BranchSpec> feed_forward;
  if (layer.experts) feed_forward.emplace_back(*layer.experts);
  if (!layer.experts || layer.mlp_beside_experts) feed_forward.emplace_back(layer.mlp);
  BlockSpec block{layer.name,
                  {{.branches = {layer.mixer.value_or(layer.attention)},
                    .before = layer.before_attention,
                    .after_branch = layer.after_attention,
                    .residual_scale = layer.residual_scale},
                   {.branches = feed_forward,
                    .before = layer.before_mlp,
                    .after_branch = layer.after_mlp,
                    .residual_scale = layer.residual_scale}},
                  layer.output_scale};
  block.sublayers.insert(block.sublayers.end(), layer.more.begin(), layer.more.end());
  return block;
}

}  // namespace

AttentionLayerSpec llama_attention(const HfConfig& config, const LlamaDefaults& defaults,
                                   const std::string& module) {
  const int64_t heads = config.size("num_attention_heads", defaults.heads);
  const bool kv_heads_stated = config.json().contains("num_key_value_heads");
  const int64_t kv_heads =
      config.size("num_key_value_heads", kv_heads_stated ? heads : defaults.kv_heads.value_or(heads));
  if (heads % kv_heads != 0) config.refuse("num_key_value_heads", "it must divide the query heads");
  const int64_t head_dim =
      config.size("head_dim", defaults.head_dim.value_or(config.size("hidden_size") / heads));
  return {.inputs = {module + ".q_proj", module + ".k_proj", module + ".v_proj"},
          .output = module + ".o_proj",
          .heads = heads,
          .kv_heads = kv_heads,
          .head_dim = head_dim,
          .rope = 0,
          .scale = static_cast<float>(1 / std::sqrt(head_dim))};
}

ModelSpec llama_like(const HfConfig& config, const LlamaDefaults& defaults,
                     const std::function<void(LlamaLayer&)>& adjust) {
  ModelSpec spec;
  spec.vocabulary = config.size("vocab_size", defaults.vocabulary);
  spec.hidden = config.size("hidden_size");
  const int64_t head_dim = llama_attention(config, defaults, "").head_dim;
  const kernels::Activation activation = config.activation(defaults.activation_key, defaults.activation);
  const NormSpec norm{.eps = static_cast<float>(config.number(defaults.eps_key, defaults.eps)),
                      .gain_offset = defaults.gain_offset};
  spec.table = spec.decoder.embedding = config.module("embed_tokens");
  spec.tied = config.flag("tie_word_embeddings", defaults.tied);
  spec.padding_row = config.padding_row(defaults.padding_row);
  spec.decoder.final_norm = norm.named(config.module("norm"));

  const int64_t layers = config.layer_count("num_hidden_layers", 0);
  const int64_t width = config.size("intermediate_size", defaults.width);
  if (!defaults.own_ropes) {
    const Json rope = rope_parameters(config, defaults.theta, defaults.rotary_share);
    if (rope.contains("full_attention")) config.refuse("rope_parameters", "this family has one RoPE");
    spec.ropes = {make_rope(config, rope, head_dim, defaults.partial_rotation)};
  }

  for (int64_t index = 0; index < layers; ++index) {
    const std::string name = config.module(fmt::format("layers.{}", index));
    LlamaLayer layer{.index = index,
                     .name = name,
                     .any_norm = norm,
                     .attention = llama_attention(config, defaults, name + ".self_attn")};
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

void LlamaLayer::add_norms_after_branches(bool keep_those_before) {
  after_attention = norm("post_attention_layernorm");
  before_mlp = norm("pre_feedforward_layernorm");
  after_mlp = norm("post_feedforward_layernorm");
  if (!keep_those_before) before_attention = before_mlp = std::nullopt;
}

void LlamaLayer::read_window(const HfConfig& config, int64_t window, bool implied) {
  const Json type = config.of_layer("layer_types", index, {"full_attention", "sliding_attention"});
  attention.window = (type.is_null() ? implied : type == "sliding_attention") ? window : 0;
}

ExpertsSpec& LlamaLayer::read_experts(const HfConfig& config, const ExpertKeys& keys) {
  return experts.emplace(families::read_experts(config, name + ".mlp", keys, mlp.activation));
}

ExpertsSpec& LlamaLayer::read_block_sparse_experts(const HfConfig& config) {
  ExpertsSpec& layer = read_experts(config, {.width = "intermediate_size"});
  layer.file_module = name + ".block_sparse_moe";
  layer.file_gate = "w1";
  layer.file_up = "w3";
  layer.file_down = "w2";
  return layer;
}

void LlamaLayer::add_shared_expert(const std::string& module, int64_t width) {
  const std::string shared = experts.value().module + "." + module;
  mlp.inputs = {shared + ".gate_proj", shared + ".up_proj"};
  mlp.output = shared + ".down_proj";
  mlp.width = width;
  mlp_beside_experts = true;
}

bool LlamaLayer::is_sparse(const HfConfig& config) const {
  const Json dense = value_of(config.json(), "mlp_only_layers");
  return (index + 1) % config.size("decoder_sparse_step", 1) == 0 &&
         std::find(dense.begin(), dense.end(), index) == dense.end();
}

}  // namespace upcast::families
