#include "src/model/families.h"

#include <fmt/ranges.h>

#include <map>
#include <ranges>

#include "src/formats/model_config.h"

namespace upcast {

ModelSpec read_model_spec(const Json& stated) {
  static const std::map<std::string, ModelSpec (*)(const Settings&)> kFamilies = {
      {"gemma", families::gemma},     {"gemma2", families::gemma2},     {"gemma3_text", families::gemma3},
      {"gpt2", families::gpt2},       {"llama", families::llama},       {"minimax_m2", families::minimax_m2},
      {"mistral", families::mistral}, {"mixtral", families::mixtral},   {"opt", families::opt},
      {"qwen2", families::qwen2},     {"qwen3", families::qwen3},       {"qwen3_moe", families::qwen3_moe},
      {"t5", families::t5},           {"ministral", families::mistral},
  };
  const Json config = settled_config(stated);
  const Settings settings(config);
  const auto family = kFamilies.find(settings.text("model_type"));
  if (family == kFamilies.end()) {
    settings.refuse("model_type", fmt::format("the supported families are {}",
                                              fmt::join(std::views::keys(kFamilies), ", ")));
  }
  for (const char* key : {"add_cross_attention", "use_bidirectional_attention"}) settings.refuse_if_true(key);
  for (const char* key : {"pruned_heads", "per_layer_config"}) {
    if (settings.has(key) && !config[key].empty()) settings.refuse(key, "all layers must have one shape");
  }
  if (!settings.flag("is_causal", true)) settings.refuse("is_causal", "decoders attend causally");

  ModelSpec spec = family->second(settings);
  spec.type = family->first;
  if (spec.table_width == 0) spec.table_width = spec.hidden;
  return spec;
}

int64_t families::layer_count(const Settings& settings, const std::string& key, int64_t fallback) {
  constexpr int64_t kMostLayers = 10000;
  const int64_t layers = settings.size(key, fallback);
  if (layers > kMostLayers) settings.refuse(key, fmt::format("the limit is {}", kMostLayers));
  return layers;
}

std::optional<int64_t> families::padding_row(const Settings& settings, std::optional<int64_t> if_absent) {
  if (!settings.json().contains("pad_token_id")) return if_absent;
  if (!settings.has("pad_token_id")) return std::nullopt;
  const int64_t row = settings.integer("pad_token_id");
  return row < 0 ? row + settings.size("vocab_size") : row;
}

}  // namespace upcast
