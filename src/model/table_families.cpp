// The families whose positions come from a learned table: absolute in GPT-2 and OPT, relative in T5.
#include <fmt/format.h>

#include <cmath>

#include "src/model/families.h"

namespace upcast::families {
namespace {

void read_heads(const Settings& settings, const char* key, int64_t fallback, ModelSpec& spec) {
  spec.heads = spec.kv_heads = settings.size(key, fallback);
  if (spec.hidden % spec.heads != 0) settings.refuse(key, "it must divide the hidden size");
  spec.head_dim = spec.hidden / spec.heads;
}

StackSpec t5_stack(const std::string& side, int64_t layers, int64_t width, bool gated) {
  const bool is_decoder = side == "decoder";
  StackSpec stack{.embedding = side + ".embed_tokens",
                  .relative_bias = side + ".block.0.layer.0.SelfAttention.relative_attention_bias",
                  .final_norm = side + ".final_layer_norm"};
  for (int64_t layer = 0; layer < layers; ++layer) {
    BlockSpec block{fmt::format("{}.block.{}", side, layer)};
    const auto next = [&](const char* module) {
      return fmt::format("{}.layer.{}.{}", block.name, block.sublayers.size(), module);
    };
    const auto add_attention = [&](const char* module, bool cross) {
      const std::string name = next(module);
      block.sublayers.push_back(
          {.branch = AttentionLayerSpec{.inputs = {name + ".q", name + ".k", name + ".v"},
                                        .output = name + ".o",
                                        .causal = is_decoder && !cross,
                                        .cross = cross},
           .before = next("layer_norm")});
    };
    add_attention("SelfAttention", false);
    if (is_decoder) add_attention("EncDecAttention", true);

    const std::string name = next("DenseReluDense");
    FeedForwardSpec feed_forward{.inputs = {name + ".wi"}, .output = name + ".wo", .width = width};
    if (gated) feed_forward.inputs = {name + ".wi_0", name + ".wi_1"};
    block.sublayers.push_back({.branch = feed_forward, .before = next("layer_norm")});
    stack.blocks.push_back(std::move(block));
  }
  return stack;
}

}  // namespace

ModelSpec gpt2(const Settings& settings) {
  ModelSpec spec;
  spec.vocabulary = settings.size("vocab_size", 50257);
  spec.hidden = settings.size("n_embd", 768);
  read_heads(settings, "n_head", 12, spec);
  spec.activation = settings.activation("activation_function", "gelu_new");
  spec.norm = {.centered = true, .eps = static_cast<float>(settings.number("layer_norm_epsilon", 1e-5))};
  spec.transposed_projections = true;
  spec.table = spec.decoder.embedding = "transformer.wte";
  spec.tied = settings.flag("tie_word_embeddings", true);
  spec.position_rows = settings.size("n_positions", 1024);
  spec.decoder.positions = "transformer.wpe";
  spec.decoder.final_norm = "transformer.ln_f";

  const int64_t layers = layer_count(settings, "n_layer", 12);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string name = fmt::format("transformer.h.{}", layer);
    double scale = settings.flag("scale_attn_weights", true) ? 1 / std::sqrt(spec.head_dim) : 1;
    if (settings.flag("scale_attn_by_inverse_layer_idx", false)) scale /= static_cast<double>(layer + 1);
    const AttentionLayerSpec attention{.inputs = {name + ".attn.c_attn"},
                                       .output = name + ".attn.c_proj",
                                       .input_bias = true,
                                       .output_bias = true,
                                       .scale = static_cast<float>(scale)};
    const FeedForwardSpec feed_forward{.inputs = {name + ".mlp.c_fc"},
                                       .output = name + ".mlp.c_proj",
                                       .width = settings.size("n_inner", 4 * spec.hidden),
                                       .bias = true};
    spec.decoder.blocks.push_back({name,
                                   {{.branch = attention, .before = name + ".ln_1"},
                                    {.branch = feed_forward, .before = name + ".ln_2"}}});
  }
  return spec;
}

ModelSpec opt(const Settings& settings) {
  ModelSpec spec;
  spec.vocabulary = settings.size("vocab_size", 50272);
  spec.hidden = settings.size("hidden_size", 768);
  spec.table_width = settings.size("word_embed_proj_dim", spec.hidden);
  read_heads(settings, "num_attention_heads", 12, spec);
  spec.activation = settings.activation("activation_function", "relu");
  spec.norm = {
      .centered = true, .affine = settings.flag("layer_norm_elementwise_affine", true), .eps = 1e-5F};
  spec.table = spec.decoder.embedding = "model.decoder.embed_tokens";
  spec.tied = settings.flag("tie_word_embeddings", true);
  spec.padding_row = padding_row(settings, 1);
  spec.position_offset = 2;
  spec.position_rows = settings.size("max_position_embeddings", 2048) + spec.position_offset;
  spec.decoder.positions = "model.decoder.embed_positions";
  if (spec.table_width != spec.hidden) {
    spec.decoder.project_in = "model.decoder.project_in";
    spec.decoder.project_out = "model.decoder.project_out";
  }
  const bool pre_norm = settings.flag("do_layer_norm_before", true);
  if (pre_norm && !settings.flag("_remove_final_layer_norm", false)) {
    spec.decoder.final_norm = "model.decoder.final_layer_norm";
  }

  const bool bias = settings.flag("enable_bias", true);
  const int64_t layers = layer_count(settings, "num_hidden_layers", 12);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string name = fmt::format("model.decoder.layers.{}", layer);
    SublayerSpec attention{AttentionLayerSpec{
        .inputs = {name + ".self_attn.q_proj", name + ".self_attn.k_proj", name + ".self_attn.v_proj"},
        .output = name + ".self_attn.out_proj",
        .input_bias = bias,
        .output_bias = bias,
        .scale = static_cast<float>(1 / std::sqrt(spec.head_dim))}};
    SublayerSpec feed_forward{FeedForwardSpec{.inputs = {name + ".fc1"},
                                              .output = name + ".fc2",
                                              .width = settings.size("ffn_dim", 3072),
                                              .bias = bias}};
    (pre_norm ? attention.before : attention.after_sum) = name + ".self_attn_layer_norm";
    (pre_norm ? feed_forward.before : feed_forward.after_sum) = name + ".final_layer_norm";
    spec.decoder.blocks.push_back({name, {attention, feed_forward}});
  }
  return spec;
}

ModelSpec t5(const Settings& settings) {
  ModelSpec spec;
  spec.vocabulary = settings.size("vocab_size", 32128);
  spec.hidden = settings.size("d_model", 512);
  spec.heads = spec.kv_heads = settings.size("num_heads", 8);
  spec.head_dim = settings.size("d_kv", 64);
  spec.norm.eps = static_cast<float>(settings.number("layer_norm_epsilon", 1e-6));
  spec.relative_buckets = settings.size("relative_attention_num_buckets", 32);
  spec.relative_max_distance = settings.size("relative_attention_max_distance", 128);
  if (spec.relative_buckets < 4 || spec.relative_max_distance <= spec.relative_buckets / 2) {
    settings.refuse("relative_attention_num_buckets",
                    "it must be at least 4, and under twice the largest distance");
  }
  const auto token = [&](const char* key, int64_t fallback) {
    const int64_t id = settings.integer(key, fallback);
    if (id < 0 || id >= spec.vocabulary) settings.refuse(key, "it must lie in the vocabulary");
    return id;
  };
  spec.decoder_pad_token = token("pad_token_id", 0);
  spec.decoder_start_token = token("decoder_start_token_id", spec.decoder_pad_token);

  const std::string kind = settings.text("feed_forward_proj", "relu");
  const bool gated = kind.starts_with("gated-");
  const std::string implied = kind == "gated-gelu" ? "gelu_new" : kind.substr(gated ? kind.find('-') + 1 : 0);
  if (!activation_named(implied))
    settings.refuse("feed_forward_proj", "use relu, gelu or silu, gated or not");
  spec.activation = settings.activation("dense_act_fn", implied);

  // transformers 5 saves every T5 as tied, and records the original setting as scale_decoder_outputs. A head
  // that is stored and differs from the table is used either way.
  spec.table = "shared";
  spec.tied = true;
  if (settings.flag("scale_decoder_outputs", settings.flag("tie_word_embeddings", true))) {
    spec.head_input_scale = static_cast<float>(1 / std::sqrt(spec.hidden));
  }

  const int64_t layers = layer_count(settings, "num_layers", 6);
  const int64_t width = settings.size("d_ff", 2048);
  spec.encoder = t5_stack("encoder", layers, width, gated);
  spec.decoder = t5_stack("decoder", layer_count(settings, "num_decoder_layers", layers), width, gated);
  return spec;
}

}  // namespace upcast::families
