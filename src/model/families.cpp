#include "src/model/families.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <map>
#include <ranges>

#include "src/formats/model_config.h"
#include "src/model/rope_spec.h"

namespace upcast {
namespace {

constexpr const char* kPositions = "max_position_embeddings";

struct Family {
  ModelSpec (*read)(const Settings&);
  int64_t positions = 0;  // with RoPE: transformers' default for max_position_embeddings
};

const Family& family_of(const Settings& settings) {
  static const std::map<std::string, Family> kFamilies = {
      {"gemma", {families::gemma, 8192}},          {"gemma2", {families::gemma2, 8192}},
      {"gemma3_text", {families::gemma3, 131072}}, {"gpt2", {families::gpt2}},
      {"llama", {families::llama, 2048}},          {"minimax_m2", {families::minimax_m2, 196608}},
      {"ministral", {families::mistral, 131072}},  {"mistral", {families::mistral, 131072}},
      {"mixtral", {families::mixtral, 131072}},    {"opt", {families::opt}},
      {"qwen2", {families::qwen2, 32768}},         {"qwen3", {families::qwen3, 32768}},
      {"qwen3_moe", {families::qwen3_moe, 32768}}, {"t5", {families::t5}},
  };
  const std::string type = settings.text("model_type");
  if (const auto family = kFamilies.find(type); family != kFamilies.end()) return family->second;
  if (type == "gemma3") {
    settings.refuse(
        "model_type",
        "this Gemma 3 wraps its text model together with one for images, as the 4B, 12B and 27B do. "
        "Upcast reads only a text model by itself, of type gemma3_text: the 270M, the 1B, or a "
        "text-only copy of this one");
  }
  settings.refuse("model_type",
                  fmt::format("{}the supported families are {}",
                              settings.has("text_config") ? "it wraps a text model in another, and " : "",
                              fmt::join(std::views::keys(kFamilies), ", ")));
}

Settings settings_of(const Json& stated) {
  Json config = settled_config(stated);
  const Settings settings(config);
  const int64_t positions = family_of(settings).positions;
  if (positions > 0 && !settings.has(kPositions)) config[kPositions] = positions;
  return Settings(std::move(config));
}

// How far RoPE's scaling stretches the positions that were trained, where max_position_embeddings may not
// count that yet. Llama 3 and Gemma 3 state the length after their own kind of scaling.
double stretched_length(const ModelSpec& spec, const Settings& settings, double stated) {
  const Json parameters = rope_parameters(settings, /*default_theta=*/0);
  const Settings rope(parameters.value("full_attention", parameters));
  const std::string type = rope.text("rope_type", rope.text("type", "default"));
  if (type != "yarn" && (type != "linear" || spec.type == "gemma3_text")) return stated;
  const char* trained = "original_max_position_embeddings";
  return rope.number("factor", 1) * rope.number(trained, settings.number(trained, stated));
}

}  // namespace

ModelSpec read_model_spec(const Json& stated) {
  const Settings settings = settings_of(stated);
  const Json& config = settings.json();
  for (const char* key : {"add_cross_attention", "use_bidirectional_attention"}) settings.refuse_if_true(key);
  for (const char* key : {"pruned_heads", "per_layer_config"}) {
    if (settings.has(key) && !config[key].empty()) settings.refuse(key, "all layers must have one shape");
  }
  if (!settings.flag("is_causal", true)) settings.refuse("is_causal", "decoders attend causally");

  ModelSpec spec = family_of(settings).read(settings);
  spec.type = settings.text("model_type");
  if (spec.table_width == 0) spec.table_width = spec.hidden;
  return spec;
}

std::optional<int64_t> model_context(const ModelSpec& spec, const Json& config) {
  if (spec.position_rows > 0) return spec.position_rows - spec.position_offset;
  if (spec.ropes.empty()) return std::nullopt;
  const Settings settings = settings_of(config);
  const double stated = settings.number(kPositions);
  if (stated < 1) settings.refuse(kPositions, "it must be positive");
  constexpr double kLongest = std::numeric_limits<int32_t>::max();  // that a token store can count
  return static_cast<int64_t>(std::min(std::max(stated, stretched_length(spec, settings, stated)), kLongest));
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
