// DeepSeek-V3, and Kimi K2 and GLM-4 MoE, which follow it: a few dense layers, and then experts with grouped
// routing beside a shared one. All but glm4_moe have latent attention.
#include <fmt/format.h>

#include <cmath>

#include "src/model/families/llama_like.h"
#include "src/model/families/rope.h"
#include "src/model/layers/latent_attention.h"

namespace upcast::families {
namespace {

void add_experts(const HfConfig& config, const GroupedRouting& routing, LlamaLayer& layer) {
  config.require("moe_layer_freq", 1);
  ExpertsSpec& experts = layer.read_experts(config, {.count = "n_routed_experts"});
  read_grouped_routing(config, routing, experts);
  layer.add_shared_expert("shared_experts", experts.width * config.size("n_shared_experts", 1));
}

// The layers for multi-token prediction are numbered on from the model's own.
ModelSpec with_prediction_layers(const HfConfig& config, ModelSpec spec) {
  constexpr int64_t kMost = 64;
  const int64_t count = config.integer("num_nextn_predict_layers", config.integer("num_mtp_layers", 1));
  for (int64_t layer = 0; layer < std::min(count, kMost); ++layer)
    spec.other_modules.push_back(
        config.module(fmt::format("layers.{}", std::ssize(spec.decoder.blocks) + layer)));
  return spec;
}

// `attention` has the family's defaults.
ModelSpec read_latent(const HfConfig& config, double eps, LatentAttentionSpec attention,
                      const std::function<void(LlamaLayer&)>& adjust) {
  attention.heads = config.size("num_attention_heads");
  config.require("num_key_value_heads", attention.heads);
  attention.query_latent =
      config.nullable("q_lora_rank", 1) == 0 ? 0 : config.size("q_lora_rank", attention.query_latent);
  attention.key_latent = config.size("kv_lora_rank", 512);
  attention.plain_dim = config.size("qk_nope_head_dim", attention.plain_dim);
  attention.rope_dim = config.size("qk_rope_head_dim", 64);
  attention.value_dim = config.size("v_head_dim", attention.value_dim);
  config.require("head_dim", attention.rope_dim);
  attention.interleaved = config.flag("rope_interleave", !config.json().contains("rope_interleave"));
  attention.bias = config.flag("attention_bias", false);
  if (attention.bias && attention.query_latent == 0)
    config.refuse("attention_bias", "it needs a q_lora_rank");

  const HfConfig rope(rope_parameters(config, /*default_theta=*/1e4));
  const bool scaled = rope.text("rope_type", rope.text("type", "default")) != "default";
  const double sharpening =
      scaled ? yarn_sharpening(rope.number("factor"), rope.number("mscale_all_dim", 0)) : 1;
  attention.scale =
      static_cast<float>(sharpening * sharpening / std::sqrt(attention.plain_dim + attention.rope_dim));

  ModelSpec spec = llama_like(config, {.head_dim = attention.rope_dim, .eps = eps}, [&](LlamaLayer& layer) {
    attention.module = layer.name + ".self_attn";
    layer.mixer = attention;
    adjust(layer);
  });
  return with_prediction_layers(config, std::move(spec));
}

ModelSpec read_deepseek(const HfConfig& config) {
  return read_latent(config, 1e-6, {.query_latent = 1536, .plain_dim = 128, .value_dim = 128},
                     [&](LlamaLayer& layer) {
                       if (layer.index >= config.integer("first_k_dense_replace", 3))
                         add_experts(config, {.groups = 8, .kept_groups = 4, .scale = 2.5}, layer);
                     });
}

ModelSpec read_glm_lite(const HfConfig& config) {
  if (!config.has("mlp_layer_types")) config.require("first_k_dense_replace", 1);
  return read_latent(config, 1e-5, {.query_latent = 768, .plain_dim = 192, .value_dim = 256},
                     [&](LlamaLayer& layer) {
                       const Json type = config.of_layer("mlp_layer_types", layer.index, {"dense", "sparse"});
                       if (type.is_null() ? layer.index > 0 : type == "sparse")
                         add_experts(config, {.scale = 1.8}, layer);
                     });
}

ModelSpec read_glm(const HfConfig& config) {
  const LlamaDefaults defaults{.kv_heads = 8, .eps = 1e-5, .partial_rotation = true, .rotary_share = 0.5};
  ModelSpec spec = llama_like(config, defaults, [&](LlamaLayer& layer) {
    layer.attention.input_bias = config.flag("attention_bias", false);
    if (config.flag("use_qk_norm", false)) layer.add_query_key_norms();
    if (layer.index >= config.integer("first_k_dense_replace", 1)) add_experts(config, {}, layer);
  });
  return with_prediction_layers(config, std::move(spec));
}

// transformers knows Kimi K2 only as DeepSeek-V3.
void settle_kimi(Json& config) {
  config["model_type"] = "deepseek_v3";
  settle_rope(config);
}

}  // namespace

Family deepseek_v3() {
  return {.type = "deepseek_v3",
          .models = "DeepSeek-V3, V3.1 and R1, and Moonlight",
          .architecture = "DeepseekV3ForCausalLM",
          .read = read_deepseek,
          .positions = 4096};
}

Family kimi_k2() {
  Family family = deepseek_v3();
  family.type = "kimi_k2";
  family.models = "Kimi K2 and K2 Thinking. A merge is of type `deepseek_v3`";
  family.settle = settle_kimi;
  return family;
}

Family kimi_k25() {
  std::vector<Renaming> renamings = nested_language_model();
  renamings.push_back({"model.language_model.layers.", "language_model.model.blocks."});  // save_pretrained's
  return {.type = "kimi_k25",
          .models = "Kimi K2.5",
          .wrapper = Wrapper{.text_types = {"deepseek_v3", "kimi_k2"},
                             .towers = {"model.vision_tower", "model.mm_projector"}},
          .renamings = renamings};
}

Family glm4_moe() {
  return {.type = "glm4_moe",
          .models = "GLM-4.5, 4.6 and 4.7",
          .architecture = "Glm4MoeForCausalLM",
          .read = read_glm,
          .positions = 131072};
}

Family glm4_moe_lite() {
  return {.type = "glm4_moe_lite",
          .models = "GLM-4.7-Flash",
          .architecture = "Glm4MoeLiteForCausalLM",
          .read = read_glm_lite,
          .positions = 202752};
}

}  // namespace upcast::families
