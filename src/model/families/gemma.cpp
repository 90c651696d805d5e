// Gemma scales its embeddings and stores its norms' gains minus 1. From Gemma 2 on, each branch has a norm on
// either side, and layers with and without a sliding window alternate.
#include <cmath>

#include "src/model/families/llama_like.h"
#include "src/model/families/rope.h"

namespace upcast::families {
namespace {

ModelSpec gemma_like(const HfConfig& config, LlamaDefaults defaults,
                     const std::function<void(LlamaLayer&)>& adjust) {
  defaults.head_dim = 256;
  defaults.tied = true;
  defaults.padding_row = 0;
  defaults.activation = "gelu_pytorch_tanh";
  defaults.gain_offset = 1;
  ModelSpec spec = llama_like(config, defaults, adjust);
  spec.embedding_scale = static_cast<float>(std::sqrt(spec.hidden));
  spec.served_only_tied = true;
  return spec;
}

void read_later_layer(const HfConfig& config, LlamaLayer& layer) {
  layer.read_attention_bias(config);
  layer.attention.scale = static_cast<float>(1 / std::sqrt(config.number("query_pre_attn_scalar", 256)));
  layer.add_norms_after_branches(/*keep_those_before=*/true);
}

ModelSpec read_gemma(const HfConfig& config) {
  return gemma_like(config, {.kv_heads = 16}, [&](LlamaLayer& layer) { layer.read_attention_bias(config); });
}

ModelSpec read_gemma2(const HfConfig& config) {
  ModelSpec spec =
      gemma_like(config, {.kv_heads = 4, .activation_key = "hidden_activation"}, [&](LlamaLayer& layer) {
        read_later_layer(config, layer);
        layer.attention.softcap = static_cast<float>(config.nullable("attn_logit_softcapping", 50));
        layer.read_window(config, sliding_window(config, 4096), layer.index % 2 == 0);
      });
  spec.logit_softcap = static_cast<float>(config.nullable("final_logit_softcapping", 30));
  return spec;
}

// Full and sliding layers each have their own RoPE, in that order.
std::vector<RopeSpec> read_gemma3_ropes(const HfConfig& config, int64_t head_dim) {
  const auto rope_of = [&](const char* layer_type, double theta) {
    return make_rope(config, rope_of_layer_type(config, layer_type, theta), head_dim,
                     /*may_be_partial=*/false);
  };
  return {rope_of("full_attention", config.number("rope_theta", 1e6)),
          rope_of("sliding_attention", config.number("rope_local_base_freq", 1e4))};
}

// It has no attention soft-cap: transformers ignores that setting, so the model is served without it.
ModelSpec read_gemma3(const HfConfig& config) {
  const LlamaDefaults defaults{.vocabulary = 262208,
                               .heads = 8,
                               .kv_heads = 4,
                               .activation_key = "hidden_activation",
                               .own_ropes = true};
  ModelSpec spec = gemma_like(config, defaults, [&](LlamaLayer& layer) {
    read_later_layer(config, layer);
    layer.add_query_key_norms();
    const int64_t window = sliding_window(config, 4096);
    if (window == 0) config.refuse("sliding_window", "Gemma 3 needs a window");
    layer.read_window(config, window, (layer.index + 1) % config.size("sliding_window_pattern", 6) != 0);
    layer.attention.rope = layer.attention.window > 0 ? 1 : 0;
  });
  spec.logit_softcap = static_cast<float>(config.nullable("final_logit_softcapping", 0));
  spec.ropes = read_gemma3_ropes(config, spec.layers<AttentionLayerSpec>().front()->head_dim);
  return spec;
}

// Without hidden_activation vLLM takes the tanh form, where transformers takes hidden_act at its word.
void settle_gemma(Json& config) {
  if (value_of(config, "hidden_act") == "gelu") supply(config, "hidden_activation", "gelu");
  settle_rope(config);
}

void settle_gemma3(Json& config) {
  if (!states(config, "layer_types"))
    supply(config, "sliding_window_pattern", value_of(config, "_sliding_window_pattern"));
  settle_layered_rope(config);
}

void require_window(const ModelSpec& /*spec*/, const HfConfig& config) {
  if (config.nullable("sliding_window", 1) == 0) config.refuse("sliding_window", "Gemma 2 needs a window");
}

}  // namespace

Family gemma() {
  return {.type = "gemma",
          .models = "Gemma 1",
          .architecture = "GemmaForCausalLM",
          .read = read_gemma,
          .positions = 8192,
          .settle = settle_gemma,
          .synonyms = {{"hidden_act", "hidden_activation"}}};
}

Family gemma2() {
  return {.type = "gemma2",
          .models = "Gemma 2",
          .architecture = "Gemma2ForCausalLM",
          .read = read_gemma2,
          .positions = 8192,
          .has_windows = true,
          .synonyms = {{"hidden_activation", "hidden_act"}},
          .refuse_contradictions = require_window};
}

Family gemma3() {
  return {.type = "gemma3",
          .models = "Gemma 3 4B, 12B and 27B",
          .architecture = "Gemma3ForConditionalGeneration",
          .wrapper = Wrapper{.text_types = {"gemma3_text"},
                             .towers = {"model.vision_tower", "model.multi_modal_projector"}},
          .renamings = nested_language_model()};
}

Family gemma3_text() {
  return {.type = "gemma3_text",
          .models = "Gemma 3 270M and 1B",
          .architecture = "Gemma3ForCausalLM",
          .read = read_gemma3,
          .positions = 131072,
          .positions_count_scaling = true,
          .has_windows = true,
          .has_rope_by_layer_type = true,
          .settle = settle_gemma3,
          .synonyms = {{"hidden_activation", "hidden_act"}}};
}

}  // namespace upcast::families
