// Mistral is Llama with a sliding window, and Mixtral is Mistral with experts. Ministral 3 scales up its
// queries at late positions.
#include "src/model/families/llama_like.h"
#include "src/model/families/rope.h"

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

// The queries' scale is folded into a RoPE of their own.
ModelSpec read_ministral3(const HfConfig& config) {
  const LlamaDefaults defaults{.kv_heads = 8, .head_dim = 128, .eps = 1e-5, .padding_row = 11};
  ModelSpec spec = llama_like(config, defaults, [&](LlamaLayer& layer) {
    layer.read_window(config, sliding_window(config, 0));
    layer.attention.query_rope = 1;
  });
  const HfConfig rope(rope_parameters(config, defaults.theta));
  RopeSpec of_queries = spec.ropes.front();
  of_queries.growth = static_cast<float>(rope.number("llama_4_scaling_beta"));
  of_queries.trained_length = rope.size(kTrainedLength);
  spec.ropes.push_back(of_queries);
  spec.window_is_shared = config.has("sliding_window");
  return spec;
}

void settle_ministral3(Json& config) {
  supply_rope(config, {{"rope_type", "yarn"},
                       {"rope_theta", 1e6},
                       {"factor", 16.0},
                       {kTrainedLength, 16384},
                       {"mscale", 1.0},
                       {"mscale_all_dim", 1.0},
                       {"llama_4_scaling_beta", 0.1}});
  settle_rope(config);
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
  family.models = "Ministral 8B";
  family.architecture = "";
  return family;
}

Family ministral3() {
  return {.type = "ministral3",
          .models = "The text model of Ministral 3, and Devstral 2",
          .architecture = "Ministral3ForCausalLM",
          .read = read_ministral3,
          .positions = 262144,
          .has_windows = true,
          .settle = settle_ministral3};
}

Family mistral3() {
  return {.type = "mistral3",
          .models = "Mistral Small 3.1 and 3.2, and Ministral 3",
          .architecture = "Mistral3ForConditionalGeneration",
          .wrapper = Wrapper{.text_types = {"mistral", "ministral", "ministral3"},
                             .towers = {"model.vision_tower", "model.multi_modal_projector"}},
          .renamings = nested_language_model()};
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
