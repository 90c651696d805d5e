// GPT-2 and OPT: LayerNorm, biases, an ungated MLP, and a learned table of absolute positions.
#include <fmt/format.h>

#include <cmath>

#include "src/model/families/family.h"
#include "src/model/layers/attention.h"
#include "src/model/layers/feed_forward.h"

namespace upcast::families {
namespace {

// The caller fills in the modules' names.
AttentionLayerSpec attention_sizes(const HfConfig& config, const char* heads_key, int64_t hidden) {
  const int64_t heads = config.size(heads_key, 12);
  if (hidden % heads != 0) config.refuse(heads_key, "it must divide the hidden size");
  return {.heads = heads, .kv_heads = heads, .head_dim = hidden / heads};
}

ModelSpec read_gpt2(const HfConfig& config) {
  ModelSpec spec;
  spec.vocabulary = config.size("vocab_size", 50257);
  spec.hidden = config.size("n_embd", 768);
  AttentionLayerSpec attention = attention_sizes(config, "n_head", spec.hidden);
  attention.input_bias = attention.output_bias = true;
  const kernels::Activation activation = config.activation("activation_function", "gelu_new");
  const NormSpec norm{.eps = static_cast<float>(config.number("layer_norm_epsilon", 1e-5)), .centered = true};
  spec.transposed_projections = true;
  spec.table = spec.decoder.embedding = "transformer.wte";
  spec.tied = config.flag("tie_word_embeddings", true);
  spec.position_rows = config.size("n_positions", 1024);
  spec.decoder.positions = "transformer.wpe";
  spec.decoder.final_norm = norm.named("transformer.ln_f");

  const int64_t layers = config.layer_count("n_layer", 12);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string name = fmt::format("transformer.h.{}", layer);
    double scale = config.flag("scale_attn_weights", true) ? 1 / std::sqrt(attention.head_dim) : 1;
    if (config.flag("scale_attn_by_inverse_layer_idx", false)) scale /= static_cast<double>(layer + 1);
    attention.inputs = {name + ".attn.c_attn"};
    attention.output = name + ".attn.c_proj";
    attention.scale = static_cast<float>(scale);
    const FeedForwardSpec mlp{.inputs = {name + ".mlp.c_fc"},
                              .output = name + ".mlp.c_proj",
                              .width = config.size("n_inner", 4 * spec.hidden),
                              .activation = activation,
                              .bias = true};
    spec.decoder.blocks.push_back({name,
                                   {{.branches = {attention}, .before = norm.named(name + ".ln_1")},
                                    {.branches = {mlp}, .before = norm.named(name + ".ln_2")}}});
  }
  return spec;
}

ModelSpec read_opt(const HfConfig& config) {
  ModelSpec spec;
  spec.vocabulary = config.size("vocab_size", 50272);
  spec.hidden = config.size("hidden_size", 768);
  spec.table_width = config.size("word_embed_proj_dim", spec.hidden);
  AttentionLayerSpec attention = attention_sizes(config, "num_attention_heads", spec.hidden);
  attention.scale = static_cast<float>(1 / std::sqrt(attention.head_dim));
  const kernels::Activation activation = config.activation("activation_function", "relu");
  const NormSpec norm{
      .eps = 1e-5F, .centered = true, .affine = config.flag("layer_norm_elementwise_affine", true)};
  spec.table = spec.decoder.embedding = "model.decoder.embed_tokens";
  spec.tied = config.flag("tie_word_embeddings", true);
  spec.padding_row = config.padding_row(1);
  spec.position_offset = 2;
  spec.position_rows = config.size("max_position_embeddings", 2048) + spec.position_offset;
  spec.decoder.positions = "model.decoder.embed_positions";
  if (spec.table_width != spec.hidden) {
    spec.decoder.project_in = "model.decoder.project_in";
    spec.decoder.project_out = "model.decoder.project_out";
  }
  const bool pre_norm = config.flag("do_layer_norm_before", true);
  if (pre_norm && !config.flag("_remove_final_layer_norm", false))
    spec.decoder.final_norm = norm.named("model.decoder.final_layer_norm");
  const auto sublayer = [&](const BranchSpec& branch, const std::string& norm_module) {
    SublayerSpec made{.branches = {branch}};
    (pre_norm ? made.before : made.after_sum) = norm.named(norm_module);
    return made;
  };

  const bool bias = attention.input_bias = attention.output_bias = config.flag("enable_bias", true);
  const int64_t layers = config.layer_count("num_hidden_layers", 12);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string name = fmt::format("model.decoder.layers.{}", layer);
    attention.inputs = {name + ".self_attn.q_proj", name + ".self_attn.k_proj", name + ".self_attn.v_proj"};
    attention.output = name + ".self_attn.out_proj";
    const FeedForwardSpec mlp{.inputs = {name + ".fc1"},
                              .output = name + ".fc2",
                              .width = config.size("ffn_dim", 3072),
                              .activation = activation,
                              .bias = bias};
    spec.decoder.blocks.push_back(
        {name,
         {sublayer(attention, name + ".self_attn_layer_norm"), sublayer(mlp, name + ".final_layer_norm")}});
  }
  return spec;
}

}  // namespace

Family gpt2() {
  return {.type = "gpt2",
          .models = "GPT-2 and DistilGPT2",
          .architecture = "GPT2LMHeadModel",
          .read = read_gpt2,
          .renamings = {{"transformer.", ""}},
          .synonyms = {{"n_embd", "hidden_size", true},
                       {"n_positions", "max_position_embeddings", true},
                       {"n_head", "num_attention_heads", true},
                       {"n_layer", "num_hidden_layers", true}}};
}

Family opt() {
  return {.type = "opt", .models = "OPT", .architecture = "OPTForCausalLM", .read = read_opt};
}

}  // namespace upcast::families
