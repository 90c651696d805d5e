#include "src/model/families/contradictions.h"

#include <algorithm>
#include <set>

#include "src/base/deciding_keys.h"
#include "src/model/families/registry.h"
#include "src/model/layers/attention.h"
#include "src/model/layers/experts.h"
#include "src/support/error.h"

namespace upcast {
namespace {

bool slides(const AttentionLayerSpec* layer) {
  return layer->window > 0;
}

// config.json may have keys that only other families, or a model's custom code, read. Their values must agree
// with what this family computes anyway.
void check_stated_values(const ModelSpec& spec, const HfConfig& config) {
  const auto layers = spec.layers<AttentionLayerSpec>();
  const AttentionLayerSpec none;
  const AttentionLayerSpec& attention = layers.empty() ? none : *layers.front();
  const auto require = [&](const char* key, float value) {
    if (!config.has(key) || static_cast<float>(config.number(key)) == value) return;
    config.refuse(key, fmt::format("a {} model in transformers has {} there. Remove the key if that is right",
                                   spec.type, value == 0 ? "none" : fmt::to_string(value)));
  };
  require("attn_logit_softcapping", attention.softcap);
  require("final_logit_softcapping", spec.logit_softcap);
  if (!layers.empty() && !family_of(config).reads_per_layer_config) {
    require("head_dim", static_cast<float>(attention.head_dim));
    require("num_key_value_heads", static_cast<float>(attention.kv_heads));
  }
  require("rotary_dim", spec.ropes.empty() ? 0 : static_cast<float>(2 * spec.ropes[0].frequencies.size()));

  const auto require_flag = [&](const char* key, bool value) {
    if (config.flag(key, value) == value) return;
    config.refuse(key,
                  fmt::format("a {} model in transformers is always as if it were {}", spec.type, value));
  };
  if (!layers.empty()) {
    require_flag("use_qk_norm", attention.query_norm.has_value());
    require_flag("attn_output_gate", attention.output_gate);
  }
  for (const ExpertsSpec* experts : spec.layers<ExpertsSpec>()) {
    require_flag("norm_topk_prob", experts->router.renormalise);
    require_flag("use_routing_bias", !experts->router.choice_bias.empty());
  }
}

void check_ropes(const ModelSpec& spec, const HfConfig& config) {
  const auto check = [&](const char* key, const Json& values) {
    if (!values.is_object()) return;
    const HfConfig rope(values);
    if (rope.text("rope_type", rope.text("type", "default")) == "default" && rope.number("factor", 1) != 1)
      config.refuse(key, "its factor needs a rope_type of linear, llama3 or yarn");
    if (rope.number("llama_4_scaling_beta", 0) != 0 && spec.ropes.back().growth == 0)
      config.refuse(key, "transformers ignores llama_4_scaling_beta in this family");
  };
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (!config.has(key) || config.json()[key].empty()) continue;
    if (spec.ropes.empty()) config.refuse(key, "this family has no RoPE");
    check(key, config.json()[key]);
  }
  if (!family_of(config).has_rope_by_layer_type) return;
  if (config.number("partial_rotary_factor", 1) != 1)
    config.refuse("partial_rotary_factor", "this family turns whole heads");
  if (!config.has("rope_parameters")) return;
  for (const auto& member : config.json()["rope_parameters"].items()) {
    if (member.key() != "full_attention" && member.key() != "sliding_attention")
      config.refuse("rope_parameters",
                    "this family has one under full_attention, and one under sliding_attention");
    check("rope_parameters", member.value());
  }
}

void check_windows(const ModelSpec& spec, const HfConfig& config) {
  refuse_mixed_windows(spec, config.json());
  if (std::ranges::any_of(spec.layers<AttentionLayerSpec>(), slides)) return;

  const Json types = config.json().value("layer_types", Json());
  if (std::find(types.begin(), types.end(), "sliding_attention") != types.end()) {
    config.refuse("layer_types",
                  "no layer can slide, because this family has no window, or `sliding_window` or "
                  "`use_sliding_window` switches it off");
  }
  if (!family_of(config).has_windows && config.has("sliding_window") &&
      config.flag("use_sliding_window", true) && types.is_null() &&
      config.number("sliding_window") < config.number("max_position_embeddings", 1e18)) {
    config.refuse("sliding_window",
                  "transformers gives this family no window. Remove the key if that is right");
  }
}

// Refuses the files and keys that would make transformers load other weights or another
// config than Upcast does.
void check_files(const BaseSource& source, const HfConfig& config) {
  if (fs::exists(source.folder() / "adapter_config.json")) {
    throw InputError(
        "{} holds adapter_config.json beside config.json, so transformers would apply that adapter when it "
        "loads the model. Give model.path a local folder without the adapter's files. To train on from the "
        "adapter, put them in a folder of their own, and give that as adapter.init_from",
        source.folder().string());
  }
  if (config.has("configuration_files")) config.refuse("configuration_files", "only config.json is read");
  if (source.saved() || !config.has("transformers_weights")) return;
  const std::string named = config.text("transformers_weights");
  // Until the weights are here, either of the usual names may be right.
  const bool single = source.has_weights() ? fs::exists(source.folder() / "model.safetensors")
                                           : named != "model.safetensors.index.json";
  const std::string weights = single ? "model.safetensors" : "model.safetensors.index.json";
  if (named != weights) config.refuse("transformers_weights", "the weights are read from " + weights);
}

}  // namespace

void refuse_contradictions(const ModelSpec& spec, const BaseSource& source) {
  if (source.as_first_read()) return;
  check_files(source, HfConfig(source.config()));
  const HfConfig config(text_settings(source.config()));
  check_stated_values(spec, config);
  check_ropes(spec, config);
  check_windows(spec, config);
  if (const auto own = family_of(config).refuse_contradictions) own(spec, config);
}

void refuse_mixed_windows(const ModelSpec& spec, const Json& stated) {
  const HfConfig config(text_settings(stated));
  if (!spec.window_is_shared || std::ranges::all_of(spec.layers<AttentionLayerSpec>(), slides)) return;
  config.refuse(config.has("layer_types") ? "layer_types" : "sliding_window",
                "in this family transformers gives `sliding_window` to every layer");
}

std::vector<std::string> stray_tensors(const ModelSpec& spec, const BaseLayout& layout) {
  const BaseSource& source = layout.source();
  if (!source.has_weights()) return {};
  std::set<std::string> declared;
  for (const Weight& weight : layout.weights()) declared.insert(weight.stored->name);

  std::vector<std::string> layer_lists;  // such as "model.layers.", as the files spell it
  for (const StackSpec* stack : spec.stacks()) {
    const std::string& name = stack->blocks.front().name;
    std::ranges::move(source.spellings(name.substr(0, name.size() - 1)), std::back_inserter(layer_lists));
  }
  std::vector<std::string> others;
  for (const std::string& module : spec.other_modules)
    std::ranges::move(source.spellings(module + "."), std::back_inserter(others));

  std::vector<std::string> stray;
  for (const TensorInfo& tensor : source.tensors().tensors()) {
    const std::string& name = tensor.name;
    const std::string weight = name.substr(0, name.rfind('.')) + ".weight";
    const auto holds_it = [&](const std::string& start) { return name.starts_with(start); };
    const bool in_layers =
        std::ranges::any_of(layer_lists, holds_it) && std::ranges::none_of(others, holds_it);
    // GPT-2 stores its causal mask as a ".bias", and some T5 files hold a cross-attention bias
    // that is never read.
    const bool learned = name == weight || (name.ends_with(".bias") && source.contains(weight));
    const bool unused = name.ends_with("EncDecAttention.relative_attention_bias.weight");
    if (in_layers && learned && !unused && !declared.contains(name)) stray.push_back(name);
  }
  return stray;
}

void refuse_stray_tensors(const ModelSpec& spec, const BaseLayout& layout) {
  const BaseSource& source = layout.source();
  const std::vector<std::string> stray = stray_tensors(spec, layout);
  if (stray.empty() || source.as_first_read()) return;
  throw InputError(
      "{} holds the tensor {}{}, which its config.json leaves out of the model. Correct {}, or save the "
      "model again without what it does not use.",
      source.folder().string(), brief(stray.front()),
      stray.size() > 1 ? fmt::format(" and {} more", stray.size() - 1) : "",
      keys_deciding_presence(source.config(), stray.front()));
}

}  // namespace upcast
