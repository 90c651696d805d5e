// T5: an encoder and a decoder, each with a learned table of relative position biases.
#include <fmt/format.h>

#include <cmath>

#include "src/model/families/family.h"
#include "src/model/layers/attention.h"
#include "src/model/layers/feed_forward.h"

namespace upcast::families {
namespace {

struct Sizes {
  int64_t heads = 0;
  int64_t head_dim = 0;
  NormSpec norm;
  int64_t width = 0;
  bool gated = false;
  kernels::Activation activation = kernels::Activation::relu;
};

StackSpec stack_of(const std::string& side, int64_t layers, const Sizes& sizes) {
  const bool is_decoder = side == "decoder";
  StackSpec stack{.embedding = side + ".embed_tokens",
                  .relative_bias = side + ".block.0.layer.0.SelfAttention.relative_attention_bias",
                  .final_norm = sizes.norm.named(side + ".final_layer_norm")};
  for (int64_t layer = 0; layer < layers; ++layer) {
    BlockSpec block{fmt::format("{}.block.{}", side, layer)};
    const auto next = [&](const char* module) {
      return fmt::format("{}.layer.{}.{}", block.name, block.sublayers.size(), module);
    };
    const auto add = [&](const BranchSpec& branch) {
      block.sublayers.push_back({.branches = {branch}, .before = sizes.norm.named(next("layer_norm"))});
    };
    const auto attention = [&](const std::string& name, bool cross) {
      return AttentionLayerSpec{.inputs = {name + ".q", name + ".k", name + ".v"},
                                .output = name + ".o",
                                .heads = sizes.heads,
                                .kv_heads = sizes.heads,
                                .head_dim = sizes.head_dim,
                                .causal = is_decoder && !cross,
                                .cross = cross,
                                .position_bias = !cross};
    };
    add(attention(next("SelfAttention"), /*cross=*/false));
    if (is_decoder) add(attention(next("EncDecAttention"), /*cross=*/true));

    const std::string name = next("DenseReluDense");
    add(FeedForwardSpec{
        .inputs = sizes.gated ? std::vector{name + ".wi_0", name + ".wi_1"} : std::vector{name + ".wi"},
        .output = name + ".wo",
        .width = sizes.width,
        .activation = sizes.activation});
    stack.blocks.push_back(std::move(block));
  }
  return stack;
}

ModelSpec read(const HfConfig& config) {
  ModelSpec spec;
  spec.vocabulary = config.size("vocab_size", 32128);
  spec.hidden = config.size("d_model", 512);
  spec.relative_heads = config.size("num_heads", 8);
  Sizes sizes{.heads = spec.relative_heads,
              .head_dim = config.size("d_kv", 64),
              .norm = {.eps = static_cast<float>(config.number("layer_norm_epsilon", 1e-6))}};
  spec.relative_buckets = config.size("relative_attention_num_buckets", 32);
  spec.relative_max_distance = config.size("relative_attention_max_distance", 128);
  if (spec.relative_buckets < 4 || spec.relative_max_distance <= spec.relative_buckets / 2) {
    config.refuse("relative_attention_num_buckets",
                  "it must be at least 4, and under twice the largest distance");
  }
  const auto token = [&](const char* key, int64_t fallback) {
    const int64_t id = config.integer(key, fallback);
    if (id < 0 || id >= spec.vocabulary) config.refuse(key, "it must lie in the vocabulary");
    return id;
  };
  spec.decoder_pad_token = token("pad_token_id", 0);
  spec.decoder_start_token = token("decoder_start_token_id", spec.decoder_pad_token);

  const std::string kind = config.text("feed_forward_proj", "relu");
  sizes.gated = kind.starts_with("gated-");
  const std::string implied =
      kind == "gated-gelu" ? "gelu_new" : kind.substr(sizes.gated ? kind.find('-') + 1 : 0);
  if (!activation_named(implied)) config.refuse("feed_forward_proj", "use relu, gelu or silu, gated or not");
  sizes.activation = config.activation("dense_act_fn", implied);

  // transformers 5 saves every T5 as tied, and records the original setting as scale_decoder_outputs. A head
  // that is stored and differs from the table is used either way.
  spec.table = "shared";
  spec.tied = true;
  if (config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", true))) {
    spec.head_input_scale = static_cast<float>(1 / std::sqrt(spec.hidden));
  }

  const int64_t layers = config.layer_count("num_layers", 6);
  sizes.width = config.size("d_ff", 2048);
  spec.encoder = stack_of("encoder", layers, sizes);
  spec.decoder = stack_of("decoder", config.layer_count("num_decoder_layers", layers), sizes);
  return spec;
}

// is_gated_act and dense_act_fn, where they are stated, overrule what feed_forward_proj implies.
void settle_feed_forward(Json& config) {
  supply(config, "feed_forward_proj", "relu");
  if (!config["feed_forward_proj"].is_string()) return;
  const std::string kind = config["feed_forward_proj"];
  const bool implies_gate = kind.starts_with("gated-");
  const std::string implied = kind == "gated-gelu" ? "gelu_new" : kind.substr(implies_gate ? 6 : 0);
  const Json gate = value_of(config, "is_gated_act");
  const Json function = value_of(config, "dense_act_fn");
  const bool gated = gate.is_boolean() ? gate.get<bool>() : implies_gate;
  const std::string name = function.is_string() ? function.get<std::string>() : implied;
  if (gated == implies_gate && name == implied) return;
  config["feed_forward_proj"] = !gated ? name : name == "gelu_new" ? "gated-gelu" : "gated-" + name;
  supply(config, "dense_act_fn", name);
}

void settle(Json& config) {
  // The decoder's depth defaults to num_layers before that takes the value of its synonym.
  if (states(config, "num_hidden_layers"))
    supply(config, "num_decoder_layers", value_of(config, "num_layers"));
  supply(config, "decoder_start_token_id", states(config, "pad_token_id") ? config["pad_token_id"] : Json(0));
  settle_feed_forward(config);
  settle_rope(config);
}

}  // namespace

Family t5() {
  return {.type = "t5",
          .models = "T5, T5 1.1 and Flan-T5",
          .architecture = "T5ForConditionalGeneration",
          .read = read,
          .settle = settle,
          .synonyms = {{"d_model", "hidden_size", true},
                       {"num_heads", "num_attention_heads", true},
                       {"num_layers", "num_hidden_layers", true},
                       {"d_kv", "head_dim", true}}};
}

}  // namespace upcast::families
