#include "src/model/families/registry.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <ranges>

#include "src/model/families/first_reading.h"
#include "src/model/families/rope.h"

namespace upcast {
namespace families {

// Declares the family's function and calls it, so that no header has to list the families too.
#define FAMILY(name)      \
  [] {                    \
    extern Family name(); \
    return name();        \
  }()

std::vector<Family> registered() {
  // clang-format off
  return {
      FAMILY(gemma),
      FAMILY(gemma2),
      FAMILY(gemma3_text),
      FAMILY(gpt2),
      FAMILY(llama),
      FAMILY(minimax_m2),
      FAMILY(ministral),
      FAMILY(mistral),
      FAMILY(mixtral),
      FAMILY(olmo2),
      FAMILY(opt),
      FAMILY(qwen2),
      FAMILY(qwen3),
      FAMILY(qwen3_moe),
      FAMILY(t5),
  };
  // clang-format on
}

}  // namespace families
namespace {

constexpr const char* kPositions = "max_position_embeddings";

HfConfig complete_config(const Json& stated) {
  Json config = settled_config(stated);
  const int64_t positions = family_of(HfConfig(config)).positions;
  if (positions > 0) supply(config, kPositions, positions);
  return HfConfig(std::move(config));
}

// How far RoPE's scaling stretches the positions that were trained, where max_position_embeddings may not
// count that yet. After Llama 3's kind of scaling it always does.
double stretched_length(const HfConfig& config, double stated) {
  const Json parameters = rope_parameters(config, /*default_theta=*/0);
  const HfConfig rope(parameters.value("full_attention", parameters));
  const std::string type = rope.text("rope_type", rope.text("type", "default"));
  if (type != "yarn" && (type != "linear" || family_of(config).positions_count_scaling)) return stated;
  return rope.number("factor", 1) * rope.number(kTrainedLength, config.number(kTrainedLength, stated));
}

}  // namespace

const std::vector<Family>& all_families() {
  static const std::vector<Family> kFamilies = families::registered();
  return kFamilies;
}

const Family* find_family(const Json& config) {
  const Json type = value_of(config, "model_type");
  if (!type.is_string()) return nullptr;
  const auto found = std::ranges::find(all_families(), type.get<std::string>(), &Family::type);
  return found == all_families().end() ? nullptr : &*found;
}

const Family& family_of(const HfConfig& config) {
  if (const Family* family = find_family(config.json())) return *family;
  if (config.text("model_type") == "gemma3") {
    config.refuse(
        "model_type",
        "this Gemma 3 wraps its text model together with one for images, as the 4B, 12B and 27B do. "
        "Upcast reads only a text model by itself, of type gemma3_text: the 270M, the 1B, or a "
        "text-only copy of this one");
  }
  config.refuse("model_type",
                fmt::format("{}the supported families are {}",
                            config.has("text_config") ? "it wraps a text model in another, and " : "",
                            fmt::join(all_families() | std::views::transform(&Family::type), ", ")));
}

Json settled_config(Json config) {
  correct(config, "torch_dtype", value_of(config, "dtype"));
  const Family* family = find_family(config);
  if (family == nullptr) return config;
  if (!family->architecture.empty()) correct(config, "architectures", Json::array({family->architecture}));
  family->settle(config);
  settle_synonyms(config, family->synonyms);
  return config;
}

BaseSource with_settled_config(BaseSource source) {
  const Json& stored = source.stored_config();
  source.set_config(settled_config(source.as_first_read() ? config_as_first_read(stored) : stored));
  return source;
}

ModelSpec read_model_spec(const Json& stated) {
  const HfConfig config = complete_config(stated);
  for (const char* key : {"add_cross_attention", "use_bidirectional_attention"}) config.refuse_if_true(key);
  for (const char* key : {"pruned_heads", "per_layer_config"}) {
    if (config.has(key) && !config.json()[key].empty()) config.refuse(key, "all layers must have one shape");
  }
  if (!config.flag("is_causal", true)) config.refuse("is_causal", "decoders attend causally");

  const Family& family = family_of(config);
  ModelSpec spec = family.read(config);
  spec.type = family.type;
  if (spec.table_width == 0) spec.table_width = spec.hidden;
  return spec;
}

std::optional<int64_t> model_context(const ModelSpec& spec, const Json& config) {
  if (spec.position_rows > 0) return spec.position_rows - spec.position_offset;
  if (spec.ropes.empty()) return std::nullopt;
  const HfConfig complete = complete_config(config);
  const double stated = complete.number(kPositions);
  if (stated < 1) complete.refuse(kPositions, "it must be positive");
  constexpr double kLongest = std::numeric_limits<int32_t>::max();  // that a token store can count
  return static_cast<int64_t>(std::min(std::max(stated, stretched_length(complete, stated)), kLongest));
}

}  // namespace upcast
