// Mistral is Llama with a sliding window, and Mixtral is Mistral with experts.
#include "src/model/families/llama_like.h"

namespace upcast::families {
namespace {

ModelSpec read_mistral(const HfConfig& config) {
  return llama_like(config, {.kv_heads = 8},
                    [&](LlamaLayer& layer) { layer.read_window(config, sliding_window(config, 4096)); });
}

ModelSpec read_mixtral(const HfConfig& config) {
  ModelSpec spec = llama_like(config, {.kv_heads = 8, .eps = 1e-5, .theta = 1e6}, [&](LlamaLayer& layer) {
    layer.read_window(config, sliding_window(config, 0));
    layer.read_block_sparse_experts(config);
  });
  spec.window_is_shared = config.has("sliding_window");
  return spec;
}

// transformers has no default for a Ministral's head_dim, and takes a Mistral with layer_types for a
// Ministral.
void settle_mistral(Json& config) {
  settle_rope(config);
  const Json hidden = value_of(config, "hidden_size");
  const Json heads = value_of(config, "num_attention_heads");
  if ((config["model_type"] == "ministral" || config.contains("layer_types")) && hidden.is_number_integer() &&
      heads.is_number_integer() && heads > 0) {
    supply(config, "head_dim", hidden.get<int64_t>() / heads.get<int64_t>());
  }
}

}  // namespace

Family mistral() {
  return {.type = "mistral",
          .models = "Mistral",
          .architecture = "MistralForCausalLM",
          .read = read_mistral,
          .positions = 131072,
          .has_windows = true,
          .settle = settle_mistral};
}

Family ministral() {
  Family family = mistral();
  family.type = "ministral";
  family.models = "Ministral, but not Ministral 3";
  family.architecture = "";
  return family;
}

Family mixtral() {
  return {.type = "mixtral",
          .models = "Mixtral",
          .architecture = "MixtralForCausalLM",
          .read = read_mixtral,
          .positions = 131072,
          .has_windows = true,
          .synonyms = {{"num_local_experts", "num_experts", true}}};
}

}  // namespace upcast::families
