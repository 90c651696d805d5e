// Qwen2 is Llama with biases on Q, K and V. Qwen3 has QK norms instead, and Qwen3-MoE adds experts.
#include "src/model/families/llama_like.h"

namespace upcast::families {
namespace {

int64_t window_of(const HfConfig& config) {
  return config.flag("use_sliding_window", false) ? sliding_window(config, 4096) : 0;
}

void read_window_of_later_layers(const HfConfig& config, LlamaLayer& layer) {
  layer.read_window(config, window_of(config), layer.index >= config.integer("max_window_layers", 28));
}

ModelSpec read_qwen2(const HfConfig& config) {
  return llama_like(config, {.kv_heads = 32}, [&](LlamaLayer& layer) {
    layer.attention.input_bias = true;
    read_window_of_later_layers(config, layer);
  });
}

ModelSpec read_qwen3(const HfConfig& config) {
  return llama_like(config, {.kv_heads = 32, .head_dim = 128}, [&](LlamaLayer& layer) {
    layer.read_attention_bias(config);
    layer.add_query_key_norms();
    read_window_of_later_layers(config, layer);
  });
}

ModelSpec read_qwen3_moe(const HfConfig& config) {
  ModelSpec spec = llama_like(config, {.kv_heads = 4}, [&](LlamaLayer& layer) {
    layer.read_attention_bias(config);
    layer.add_query_key_norms();
    layer.read_window(config, window_of(config));
    if (layer.is_sparse(config))
      layer.read_experts(config).router.renormalise = config.flag("norm_topk_prob", false);
  });
  spec.window_is_shared =
      config.flag("use_sliding_window", false) && config.nullable("sliding_window", 1) != 0;
  return spec;
}

void refuse_window_layers(const ModelSpec& spec, const HfConfig& config) {
  if (spec.window_is_shared && config.integer("max_window_layers", 0) > 0)
    config.refuse("max_window_layers", "in this family transformers gives the window to every layer");
}

}  // namespace

Family qwen2() {
  return {.type = "qwen2",
          .models = "Qwen2 and Qwen2.5",
          .architecture = "Qwen2ForCausalLM",
          .read = read_qwen2,
          .positions = 32768,
          .has_windows = true};
}

Family qwen3() {
  return {.type = "qwen3",
          .models = "Qwen3",
          .architecture = "Qwen3ForCausalLM",
          .read = read_qwen3,
          .positions = 32768,
          .has_windows = true};
}

Family qwen3_moe() {
  return {.type = "qwen3_moe",
          .models = "Qwen3 with experts",
          .architecture = "Qwen3MoeForCausalLM",
          .read = read_qwen3_moe,
          .positions = 32768,
          .has_windows = true,
          .synonyms = {{"num_experts", "num_local_experts", true}},
          .refuse_contradictions = refuse_window_layers};
}

}  // namespace upcast::families
