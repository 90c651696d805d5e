// Granite is Llama with multipliers on its embeddings, attention scores, branches and logits.
#include "src/model/families/llama_like.h"

namespace upcast::families {
namespace {

ModelSpec read(const HfConfig& config) {
  const auto multiplier = [&](const char* key) {
    if (config.number(key, 1) <= 0) config.refuse(key, "it must be positive");
    return static_cast<float>(config.number(key, 1));
  };
  ModelSpec spec = llama_like(config, {}, [&](LlamaLayer& layer) {
    layer.read_attention_bias(config);
    layer.attention.scale = multiplier("attention_multiplier");
    layer.mlp.bias = config.flag("mlp_bias", false);
    layer.residual_scale = multiplier("residual_multiplier");
  });
  spec.embedding_scale = multiplier("embedding_multiplier");
  spec.head_input_scale = 1 / multiplier("logits_scaling");
  return spec;
}

}  // namespace

Family granite() {
  return {.type = "granite",
          .models = "Granite 3 and 4.1, dense",
          .architecture = "GraniteForCausalLM",
          .read = read,
          .positions = 2048};
}

}  // namespace upcast::families
