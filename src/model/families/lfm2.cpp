// LFM2 mixes tokens with a gated short convolution in most layers, and with attention in the others.
#include "kernels/arithmetic.h"
#include "src/model/families/llama_like.h"
#include "src/model/layers/gated_convolution.h"

namespace upcast::families {
namespace {

int64_t adjusted_width(const HfConfig& config, int64_t stated) {
  if (!config.flag("block_auto_adjust_ff_dim", true)) return stated;
  const int64_t width = 2 * stated / 3;
  const double multiplier = config.nullable("block_ffn_dim_multiplier", 1);
  if (multiplier < 0 || multiplier > 1024)
    config.refuse("block_ffn_dim_multiplier", "it must lie between 0 and 1024");
  if (multiplier == 0) return width;
  return kernels::round_up(static_cast<int64_t>(multiplier * static_cast<double>(width)),
                           config.size("block_multiple_of", 256));
}

bool attends(const HfConfig& config, int64_t layer) {
  const Json type = config.of_layer("layer_types", layer, {"full_attention", "conv"});
  if (!type.is_null()) return type == "full_attention";
  const Json listed = value_of(config.json(), "full_attn_idxs");
  return listed.is_null() || std::find(listed.begin(), listed.end(), layer) != listed.end();
}

ModelSpec read(const HfConfig& config) {
  config.require("hidden_act", "silu");
  config.require("block_use_swiglu", true);
  const LlamaDefaults defaults{
      .kv_heads = 8, .eps_key = "norm_eps", .eps = 1e-5, .theta = 1e6, .tied = true, .padding_row = 0};
  ModelSpec spec = llama_like(config, defaults, [&](LlamaLayer& layer) {
    layer.before_attention = layer.norm("operator_norm");
    layer.attention.output = layer.name + ".self_attn.out_proj";
    layer.attention.query_norm = layer.norm("self_attn.q_layernorm");
    layer.attention.key_norm = layer.norm("self_attn.k_layernorm");
    if (!attends(config, layer.index)) {
      layer.mixer = GatedConvolutionSpec{layer.name + ".conv", config.size("conv_L_cache", 3),
                                         config.flag("conv_bias", false)};
    }
    layer.before_mlp = layer.norm("ffn_norm");
    layer.mlp.inputs = {layer.name + ".feed_forward.w1", layer.name + ".feed_forward.w3"};
    layer.mlp.output = layer.name + ".feed_forward.w2";
    layer.mlp.width = adjusted_width(config, layer.mlp.width);
  });
  spec.decoder.final_norm.value().module = config.module("embedding_norm");
  return spec;
}

// tie_embedding would overrule a merge that unties the head.
void settle(Json& config) {
  if (states(config, "tie_embedding")) config["tie_word_embeddings"] = value_of(config, "tie_embedding");
  config.erase("tie_embedding");
  settle_rope(config);
}

}  // namespace

Family lfm2() {
  return {.type = "lfm2",
          .models = "LFM2 and LFM2.5, dense",
          .architecture = "Lfm2ForCausalLM",
          .read = read,
          .positions = 128000,
          .settle = settle,
          .synonyms = {{"intermediate_size", "block_ff_dim", true}}};
}

}  // namespace upcast::families
