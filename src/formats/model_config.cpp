#include "src/formats/model_config.h"

#include <cmath>
#include <map>
#include <utility>
#include <vector>

namespace upcast {
namespace {

constexpr const char* kTrainedLength = "original_max_position_embeddings";
constexpr const char* kTurningShare = "partial_rotary_factor";

// Null if absent, or if `object` is not an object.
Json value_of(const Json& object, const std::string& key) {
  return object.contains(key) ? object[key] : Json();
}

bool states(const Json& object, const std::string& key) {
  return object.contains(key) && !object[key].is_null();
}

bool is_filled(const Json& value) {
  return value.is_object() && !value.empty();
}

// Gives `key` the value, if there is one and `key` has none.
void supply(Json& object, const std::string& key, Json value) {
  if (!value.is_null() && !states(object, key)) object[key] = std::move(value);
}

// Gives `key` the value, if there is one and `key` has another.
void correct(Json& object, const std::string& key, Json value) {
  if (!value.is_null() && states(object, key)) object[key] = std::move(value);
}

std::string type_of(const Json& config) {
  const Json type = value_of(config, "model_type");
  return type.is_string() ? type.get<std::string>() : "";
}

struct Synonym {
  const char* own;    // the family's key
  const char* other;  // serves where that is absent
  bool other_wins = false;
};

std::vector<Synonym> synonyms(const std::string& type) {
  if (type == "gpt2") {
    return {{"n_embd", "hidden_size", true},
            {"n_positions", "max_position_embeddings", true},
            {"n_head", "num_attention_heads", true},
            {"n_layer", "num_hidden_layers", true}};
  }
  if (type == "t5") {
    return {{"d_model", "hidden_size", true},
            {"num_heads", "num_attention_heads", true},
            {"num_layers", "num_hidden_layers", true},
            {"d_kv", "head_dim", true}};
  }
  if (type == "mixtral" || type == "minimax_m2") return {{"num_local_experts", "num_experts", true}};
  if (type == "qwen3_moe") return {{"num_experts", "num_local_experts", true}};
  if (type == "gemma") return {{"hidden_act", "hidden_activation"}};
  if (type == "gemma2" || type == "gemma3_text") return {{"hidden_activation", "hidden_act"}};
  return {};
}

// transformers chooses the class by model_type, and the others by architectures.
void settle_architecture(Json& config, const std::string& type) {
  static const std::map<std::string, std::string> kClasses = {
      {"gemma", "GemmaForCausalLM"},
      {"gemma2", "Gemma2ForCausalLM"},
      {"gemma3_text", "Gemma3ForCausalLM"},
      {"gpt2", "GPT2LMHeadModel"},
      {"llama", "LlamaForCausalLM"},
      {"minimax_m2", "MiniMaxM2ForCausalLM"},
      {"mistral", "MistralForCausalLM"},
      {"mixtral", "MixtralForCausalLM"},
      {"opt", "OPTForCausalLM"},
      {"qwen2", "Qwen2ForCausalLM"},
      {"qwen3", "Qwen3ForCausalLM"},
      {"qwen3_moe", "Qwen3MoeForCausalLM"},
      {"t5", "T5ForConditionalGeneration"},
  };
  if (kClasses.contains(type)) correct(config, "architectures", Json::array({kClasses.at(type)}));
}

// is_gated_act and dense_act_fn, where they are stated, overrule what feed_forward_proj implies.
void settle_t5_feed_forward(Json& config) {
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

Json rope_type(const Json& rope) {
  return value_of(rope, states(rope, "rope_type") ? "rope_type" : "type");
}

// `rope` takes the keys of `scaling`, which is another spelling of it.
void overlay(Json& rope, const Json& scaling) {
  rope.update(scaling);
  if (const Json type = rope_type(scaling); !type.is_null()) rope["rope_type"] = type;
  correct(rope, "type", rope_type(rope));
}

// transformers lets rope_scaling replace rope_parameters whole, and with it loses the model's theta.
void settle_rope(Json& config) {
  const Json parameters = value_of(config, "rope_parameters");
  const Json scaling = value_of(config, "rope_scaling");
  const bool both = is_filled(parameters) && is_filled(scaling);
  Json rope = is_filled(scaling) ? scaling : parameters;
  if (!is_filled(rope)) return;
  if (both) {
    for (const char* key : {"rope_theta", kTurningShare}) supply(rope, key, value_of(config, key));
    for (const char* key : {"rope_theta", kTurningShare}) supply(rope, key, value_of(parameters, key));
    if (rope_type(scaling).is_null() || rope_type(scaling) == rope_type(parameters)) {
      const Json scaled = std::exchange(rope, parameters);
      overlay(rope, scaled);
    } else if (rope_type(scaling) == "yarn" || rope_type(scaling) == "llama3") {
      supply(rope, kTrainedLength, value_of(parameters, kTrainedLength));
    }
  }
  correct(rope, "type", rope_type(rope));
  correct(rope, kTrainedLength, value_of(config, kTrainedLength));
  if (rope_type(rope) == "yarn" || rope_type(rope) == "llama3")
    supply(rope, kTrainedLength, value_of(config, kTrainedLength));
  for (const char* key : {"rope_theta", kTurningShare}) correct(config, key, value_of(rope, key));
  if (is_filled(parameters)) config["rope_parameters"] = rope;
  if (!is_filled(scaling)) return;
  config["rope_scaling"] = rope;
  supply(config, "rope_theta", value_of(rope, "rope_theta"));  // where transformers 4 looks
}

// Gemma 3 has a RoPE for each type of layer, and rope_scaling belongs to the full ones.
void settle_layered_rope(Json& config) {
  const Json parameters = value_of(config, "rope_parameters");
  Json full = value_of(parameters, "full_attention");
  if (!full.is_object()) full = Json::object();
  const Json scaling = value_of(config, "rope_scaling");
  if (is_filled(scaling)) overlay(full, scaling);
  if (rope_type(full) == "yarn" || rope_type(full) == "llama3") {
    supply(full, kTrainedLength, value_of(config, kTrainedLength));
    correct(config, kTrainedLength, value_of(full, kTrainedLength));
  }
  if (is_filled(scaling)) config["rope_scaling"] = full;
  if (parameters.is_object() && !full.empty()) config["rope_parameters"]["full_attention"] = full;
  correct(config, "rope_theta", value_of(full, "rope_theta"));
  correct(config, "rope_local_base_freq", value_of(value_of(parameters, "sliding_attention"), "rope_theta"));
}

// MiniMax-M2's own code turns rotary_dim channels. transformers knows only partial_rotary_factor.
void settle_rotary_dim(Json& config) {
  const Json head = states(config, "head_dim") ? config["head_dim"] : Json(128);
  const Json channels = value_of(config, "rotary_dim");
  if (!head.is_number_integer() || head < 1 || head > 1 << 30) return;
  const auto width = head.get<double>();
  Json share = value_of(config, kTurningShare);
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (states(value_of(config, key), kTurningShare)) share = config[key][kTurningShare];
  }
  if (share.is_number() && share > 0 && share <= 1) {
    if (share < 1 || states(config, "rotary_dim"))
      config["rotary_dim"] = static_cast<int64_t>(width * share.get<double>());
  } else if (share.is_null() && channels.is_number_integer() && channels > 0 && channels < head) {
    const double exact = channels.get<double>() / width;
    // Readers multiply and truncate.
    config[kTurningShare] = width * exact < channels.get<double>() ? std::nextafter(exact, 1.0) : exact;
  }
}

}  // namespace

Json settled_config(Json config) {
  const std::string type = type_of(config);
  correct(config, "torch_dtype", value_of(config, "dtype"));
  settle_architecture(config, type);
  if (type == "t5") {
    // The decoder's depth defaults to num_layers before that takes the value of its synonym.
    if (states(config, "num_hidden_layers"))
      supply(config, "num_decoder_layers", value_of(config, "num_layers"));
    supply(config, "decoder_start_token_id",
           states(config, "pad_token_id") ? config["pad_token_id"] : Json(0));
    settle_t5_feed_forward(config);
  }
  for (const auto& [own, other, other_wins] : synonyms(type)) {
    supply(config, own, value_of(config, other));
    if (other_wins) correct(config, own, value_of(config, other));
    correct(config, other, value_of(config, own));
  }
  // Without this key vLLM takes the tanh form, where transformers takes hidden_act at its word.
  if (type == "gemma" && value_of(config, "hidden_act") == "gelu")
    supply(config, "hidden_activation", "gelu");

  if (type == "gemma3_text") {
    if (!states(config, "layer_types"))
      supply(config, "sliding_window_pattern", value_of(config, "_sliding_window_pattern"));
    settle_layered_rope(config);
  } else {
    settle_rope(config);
  }
  if (type == "minimax_m2") settle_rotary_dim(config);

  // transformers takes a Mistral with layer_types for a Ministral, which has no default for head_dim.
  const Json hidden = value_of(config, "hidden_size");
  const Json heads = value_of(config, "num_attention_heads");
  if ((type == "ministral" || (type == "mistral" && config.contains("layer_types"))) &&
      hidden.is_number_integer() && heads.is_number_integer() && heads > 0) {
    supply(config, "head_dim", hidden.get<int64_t>() / heads.get<int64_t>());
  }
  return config;
}

Json config_as_first_read(Json config) {
  const std::string type = type_of(config);
  for (const Synonym& synonym : synonyms(type)) {
    const bool was_read = type == "qwen3_moe" ||
                          (synonym.other == std::string_view("num_experts") && !states(config, synonym.own));
    if (!was_read) config.erase(synonym.other);
  }
  for (const char* key : {"is_gated_act", "_sliding_window_pattern"}) config.erase(key);

  const Json scaling = value_of(config, "rope_scaling");
  if (type == "gemma3_text") {
    const Json full = value_of(value_of(config, "rope_parameters"), "full_attention");
    if (is_filled(scaling)) supply(config["rope_scaling"], "rope_type", value_of(full, "rope_type"));
  } else if (is_filled(scaling)) {
    config.erase("rope_parameters");
  }
  if (type == "minimax_m2" && states(config, "rotary_dim")) {  // a share of 1 gave way to it
    if (value_of(config, kTurningShare) == 1) config.erase(kTurningShare);
    for (const char* key : {"rope_parameters", "rope_scaling"}) {
      if (value_of(value_of(config, key), kTurningShare) == 1) config[key].erase(kTurningShare);
    }
  }
  return config;
}

}  // namespace upcast
