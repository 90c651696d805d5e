// Gemma 4 has Gemma 3's four norms, but stores their gains as they are. Its full layers have wider heads than
// its sliding ones, its last layers may reuse earlier keys and values, and it may have experts beside each
// MLP, or an input of its own for each layer.
#include <fmt/format.h>

#include <array>
#include <charconv>
#include <cmath>

#include "src/model/families/llama_like.h"
#include "src/model/families/rope.h"
#include "src/model/layers/per_layer_inputs.h"

namespace upcast::families {
namespace {

// In the order of ModelSpec::ropes.
constexpr std::array kLayerTypes{"full_attention", "sliding_attention"};

struct Variant {
  int64_t window = 0;
  int64_t per_layer_width = 0;
  bool has_experts = false;
};

// An index into kLayerTypes. transformers makes the last layer a full one.
size_t type_of(const HfConfig& config, int64_t layer) {
  const Json type = config.of_layer("layer_types", layer, {kLayerTypes[0], kLayerTypes[1]});
  const bool is_last = layer + 1 == config.size("num_hidden_layers");
  if (is_last && type == kLayerTypes[1])
    config.refuse("layer_types", "the last layer must be full_attention");
  return (type.is_null() ? !is_last && (layer + 1) % 6 != 0 : type == kLayerTypes[1]) ? 1 : 0;
}

// The settings in which a layer differs from the model. transformers writes them out as per_layer_config.
HfConfig own_settings(const HfConfig& config, int64_t layer) {
  constexpr const char* kKey = "per_layer_config";
  Json own = Json::object();
  if (!config.json().contains(kKey) && type_of(config, layer) == 0) {
    own["head_dim"] = config.size("global_head_dim", 512);
    if (config.flag("attention_k_eq_v", false) && config.has("num_global_key_value_heads"))
      own["num_key_value_heads"] = config.size("num_global_key_value_heads");
  }
  const Json stated = value_of(config.json(), kKey);
  for (const auto& entry : stated.items()) {
    int64_t index = -1;
    std::from_chars(entry.key().data(), entry.key().data() + entry.key().size(), index);
    if (index < 0 || !entry.value().is_object()) config.refuse(kKey, "it must have settings by layer number");
    if (index == layer) own = entry.value();
  }
  for (const auto& setting : own.items()) {
    if (setting.key() != "head_dim" && setting.key() != "num_key_value_heads")
      config.refuse(kKey, "layers may differ only in head_dim and num_key_value_heads");
  }
  return HfConfig(own);
}

void read_attention(const HfConfig& config, const Variant& variant, LlamaLayer& layer) {
  AttentionLayerSpec& attention = layer.attention;
  const size_t type = type_of(config, layer.index);
  const HfConfig own = own_settings(config, layer.index);
  attention.head_dim = own.size("head_dim", attention.head_dim);
  attention.kv_heads = own.size("num_key_value_heads", attention.kv_heads);
  if (attention.heads % attention.kv_heads != 0)
    own.refuse("num_key_value_heads", "it must divide the query heads");
  attention.scale = 1;
  attention.rope = type;
  attention.window = type == 1 ? config.size("sliding_window", variant.window) : 0;
  layer.read_attention_bias(config);
  layer.add_query_key_norms();
  attention.value_norm = layer.norm("self_attn.v_norm");
  attention.value_norm->affine = false;
  if (type == 0 && config.flag("attention_k_eq_v", false)) attention.inputs.pop_back();
}

// Each of the last layers takes the keys and values of the last layer of its type before them.
void share_keys(const HfConfig& config, LlamaLayer& layer, std::vector<std::string>& unused) {
  const int64_t layers = config.size("num_hidden_layers");
  const int64_t first = layers - config.integer("num_kv_shared_layers", 0);
  const size_t type = type_of(config, layer.index);
  int64_t giver = std::min(first, layers) - 1;
  while (giver >= 0 && type_of(config, giver) != type) --giver;
  if (giver < 0 || first > layers)
    config.refuse("num_kv_shared_layers", "it must leave a layer of each type with keys of its own");

  AttentionLayerSpec& attention = layer.attention;
  const std::string name = fmt::format("the keys of layer {}", giver);
  for (int64_t taker = first; layer.index == giver && taker < layers; ++taker) {
    if (type_of(config, taker) == type) attention.gives_keys = name;
  }
  if (layer.index < first) return;
  attention.takes_keys = name;
  attention.inputs.resize(1);
  attention.key_norm = attention.value_norm = std::nullopt;
  for (const char* leaf : {"k_proj", "v_proj", "k_norm"}) unused.push_back(layer.name + ".self_attn." + leaf);
  if (config.flag("use_double_wide_mlp", false)) layer.mlp.width *= 2;
}

// The MLP, the experts and the router each normalise the same input, and differ only in their gains.
void add_experts(const HfConfig& config, LlamaLayer& layer) {
  layer.mlp.frame = {.input_gain = layer.before_mlp.value().module,
                     .output_norm = layer.norm("post_feedforward_layernorm_1")};
  layer.before_mlp->affine = false;
  layer.mlp_beside_experts = true;
  ExpertsSpec& experts = layer.read_experts(config, {.chosen = "top_k_experts"});
  experts.module = experts.file_module = layer.name;
  experts.input_gain = layer.name + ".pre_feedforward_layernorm_2";
  experts.output_norm = layer.norm("post_feedforward_layernorm_2");
  experts.router.module = "router.proj";
  experts.router.is_linear = true;
  experts.router.input_gain = "router.scale";
  experts.router.expert_scales = "router.per_expert_scale";
}

std::vector<RopeSpec> read_ropes(const HfConfig& config, const ModelSpec& spec) {
  if (config.has("rope_scaling")) config.refuse("rope_scaling", "this family reads only rope_parameters");
  std::array<const AttentionLayerSpec*, 2> examples{};
  for (const AttentionLayerSpec* layer : spec.layers<AttentionLayerSpec>()) {
    const AttentionLayerSpec*& example = examples.at(layer->rope.value());
    if (example != nullptr && (example->head_dim != layer->head_dim || example->kv_heads != layer->kv_heads))
      config.refuse("per_layer_config", "the layers of one type must have one shape");
    example = layer;
  }
  std::vector<RopeSpec> ropes;
  for (size_t type = 0; type < examples.size() && examples.at(type) != nullptr; ++type) {
    Json rope = rope_of_layer_type(config, kLayerTypes.at(type), type == 0 ? 1e6 : 1e4);
    if (type == 0 && !config.has("rope_parameters"))
      rope.update({{"rope_type", "proportional"}, {kRotaryShare, 0.25}});
    ropes.push_back(make_rope(config, rope, examples.at(type)->head_dim, /*may_be_partial=*/false));
  }
  return ropes;
}

ModelSpec read(const HfConfig& config, const Variant& variant) {
  const LlamaDefaults defaults{.kv_heads = 4,
                               .head_dim = 256,
                               .tied = true,
                               .padding_row = 0,
                               .activation_key = "hidden_activation",
                               .activation = "gelu_pytorch_tanh",
                               .own_ropes = true};
  std::vector<std::string> unused;
  ModelSpec spec = llama_like(config, defaults, [&](LlamaLayer& layer) {
    read_attention(config, variant, layer);
    share_keys(config, layer, unused);
    layer.add_norms_after_branches(/*keep_those_before=*/true);
    if (variant.has_experts) add_experts(config, layer);
    if (variant.per_layer_width > 0) {
      const PerLayerGateSpec gate{layer.name + ".per_layer_input_gate", layer.name + ".per_layer_projection",
                                  layer.index, layer.mlp.activation};
      layer.more.push_back({.branches = {gate}, .after_branch = layer.norm("post_per_layer_input_norm")});
    }
    layer.output_scale = layer.name + ".layer_scalar";
  });
  if (variant.per_layer_width > 0) {
    spec.decoder.per_layer_inputs = {
        .table = config.module("embed_tokens_per_layer"),
        .projection = config.module("per_layer_model_projection"),
        .norm = spec.decoder.final_norm.value().named(config.module("per_layer_projection_norm")),
        .vocabulary = config.size("vocab_size_per_layer_input", 262144),
        .width = variant.per_layer_width};
  }
  spec.ropes = read_ropes(config, spec);
  spec.embedding_scale = static_cast<float>(std::sqrt(spec.hidden));
  spec.logit_softcap = static_cast<float>(config.nullable("final_logit_softcapping", 0));
  spec.served_only_tied = true;
  spec.other_modules = std::move(unused);
  return spec;
}

ModelSpec read_gemma4(const HfConfig& config) {
  constexpr const char* kWidth = "hidden_size_per_layer_input";
  return read(config, {.window = 512,
                       .per_layer_width = config.nullable(kWidth, 1) == 0 ? 0 : config.size(kWidth, 256),
                       .has_experts = config.flag("enable_moe_block", false)});
}

ModelSpec read_unified(const HfConfig& config) {
  config.require("hidden_size_per_layer_input", 0);
  config.require("enable_moe_block", false);
  return read(config, {.window = 1024});
}

}  // namespace

Family gemma4_text() {
  return {.type = "gemma4_text",
          .models = "The text model of `gemma4` by itself",
          .architecture = "Gemma4ForCausalLM",
          .read = read_gemma4,
          .positions = 131072,
          .has_windows = true,
          .has_rope_by_layer_type = true,
          .reads_per_layer_config = true,
          .settle = [](Json& /*config*/) {}};
}

Family gemma4() {
  return {.type = "gemma4",
          .models = "Gemma 4 E2B, E4B, 26B-A4B and 31B",
          .architecture = "Gemma4ForConditionalGeneration",
          .wrapper = Wrapper{.text_types = {"gemma4_text"},
                             .towers = {"model.vision_tower", "model.embed_vision", "model.audio_tower",
                                        "model.embed_audio"}}};
}

Family gemma4_unified_text() {
  Family family = gemma4_text();
  family.type = "gemma4_unified_text";
  family.models = "The text model of `gemma4_unified` by itself";
  family.architecture = "Gemma4UnifiedForCausalLM";
  family.read = read_unified;
  family.positions = 262144;
  return family;
}

Family gemma4_unified() {
  return {.type = "gemma4_unified",
          .models = "Gemma 4 12B",
          .architecture = "Gemma4UnifiedForConditionalGeneration",
          .wrapper = Wrapper{.text_types = {"gemma4_unified_text"},
                             .towers = {"model.embed_vision", "model.vision_embedder", "model.embed_audio"}}};
}

}  // namespace upcast::families
