#include "src/model/families/registry.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <ranges>

#include "src/formats/model_folder.h"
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
      FAMILY(deepseek_v3),
      FAMILY(gemma),
      FAMILY(gemma2),
      FAMILY(gemma3),
      FAMILY(gemma3_text),
      FAMILY(gemma4),
      FAMILY(gemma4_text),
      FAMILY(gemma4_unified),
      FAMILY(gemma4_unified_text),
      FAMILY(glm4_moe),
      FAMILY(glm4_moe_lite),
      FAMILY(gpt2),
      FAMILY(gpt_oss),
      FAMILY(granite),
      FAMILY(kimi_k2),
      FAMILY(kimi_k25),
      FAMILY(lfm2),
      FAMILY(llama),
      FAMILY(minimax_m2),
      FAMILY(ministral),
      FAMILY(ministral3),
      FAMILY(mistral),
      FAMILY(mistral3),
      FAMILY(mixtral),
      FAMILY(nemotron_h),
      FAMILY(olmo2),
      FAMILY(olmo3),
      FAMILY(opt),
      FAMILY(phi3),
      FAMILY(qwen2),
      FAMILY(qwen3),
      FAMILY(qwen3_5),
      FAMILY(qwen3_5_moe),
      FAMILY(qwen3_5_moe_text),
      FAMILY(qwen3_5_text),
      FAMILY(qwen3_moe),
      FAMILY(qwen3_next),
      FAMILY(smollm3),
      FAMILY(t5),
  };
  // clang-format on
}

}  // namespace families
namespace {

constexpr const char* kPositions = "max_position_embeddings";

constexpr const char* kTied = "tie_word_embeddings";

// The settled config of the text model, with its default for kPositions.
HfConfig complete_config(const Json& stated) {
  const bool wraps = family_of(HfConfig(stated)).wrapper.has_value();
  Json config = text_settings(settled_config(stated));
  const int64_t positions = family_of(HfConfig(config)).positions;
  if (positions > 0) supply(config, kPositions, positions);
  return wraps ? HfConfig(std::move(config), "model.language_model") : HfConfig(std::move(config));
}

Json with_text_type(Json text, const Wrapper& wrapper) {
  supply(text, "model_type", wrapper.text_types.front());
  return text;
}

void settle_wrapper(Json& config, const Wrapper& wrapper) {
  if (!value_of(config, kTextConfig).is_object()) return;
  supply(config, kTied, value_of(config[kTextConfig], kTied));
  Json& text = config[kTextConfig];
  const bool typed = states(text, "model_type");
  text = with_text_type(text, wrapper);
  if (const Family* family = find_family(text); family != nullptr && !family->wrapper) {
    family->settle(text);
    settle_synonyms(text, family->synonyms);
  }
  if (!typed) text.erase("model_type");
  correct(text, kTied, value_of(config, kTied));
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
  config.text("model_type");  // a missing one has a message of its own
  config.refuse("model_type",
                fmt::format("{}the supported families are {}",
                            config.has(kTextConfig) ? "it wraps a text model in another, and " : "",
                            fmt::join(all_families() | std::views::transform(&Family::type), ", ")));
}

Json settled_config(Json config) {
  correct(config, "torch_dtype", value_of(config, "dtype"));
  const Family* family = find_family(config);
  if (family == nullptr) return config;
  if (!family->architecture.empty()) correct(config, "architectures", Json::array({family->architecture}));
  if (family->wrapper) {
    settle_wrapper(config, *family->wrapper);
  } else {
    family->settle(config);
    settle_synonyms(config, family->synonyms);
  }
  return config;
}

Json text_settings(const Json& stated) {
  const HfConfig config(stated);
  const std::optional<Wrapper>& wrapper = family_of(config).wrapper;
  if (!wrapper) return stated;
  if (!value_of(stated, kTextConfig).is_object())
    config.refuse(kTextConfig, "it must have the text model's settings");
  Json text = with_text_type(stated[kTextConfig], *wrapper);
  if (std::ranges::count(wrapper->text_types, HfConfig(text).text("model_type")) == 0) {
    HfConfig(text).refuse("model_type",
                          fmt::format("the text model within {} must be {}", config.text("model_type"),
                                      fmt::join(wrapper->text_types, " or ")));
  }
  text[kTied] = config.flag(kTied, wrapper->tied);
  return text;
}

BaseSource with_settled_config(BaseSource source) {
  const Json& stored = source.stored_config();
  source.set_config(settled_config(source.as_first_read() ? config_as_first_read(stored) : stored));
  if (const Family* family = find_family(stored)) source.set_renamings(family->renamings);
  return source;
}

ModelSpec read_model_spec(const Json& stated) {
  const HfConfig config = complete_config(stated);
  const Family& family = family_of(config);
  config.refuse_if_true("add_cross_attention");
  // Gemma 4's "vision" concerns the tokens of images alone.
  const Json both_ways = value_of(config.json(), "use_bidirectional_attention");
  if (!both_ways.is_null() && both_ways != false && both_ways != "vision")
    config.refuse("use_bidirectional_attention", "it changes what the model computes");
  const auto refuse_unless_empty = [&](const char* key) {
    if (config.has(key) && !config.json()[key].empty()) config.refuse(key, "all layers must have one shape");
  };
  refuse_unless_empty("pruned_heads");
  if (!family.reads_per_layer_config) refuse_unless_empty("per_layer_config");
  if (!config.flag("is_causal", true)) config.refuse("is_causal", "decoders attend causally");

  ModelSpec spec = family.read(config);
  const Family& outer = family_of(HfConfig(stated));
  spec.type = outer.type;
  spec.multimodal = outer.wrapper.has_value();
  if (outer.wrapper) std::ranges::copy(outer.wrapper->towers, std::back_inserter(spec.other_modules));
  if (spec.table_width == 0) spec.table_width = spec.hidden;
  return spec;
}

std::optional<int64_t> model_context(const ModelSpec& spec, const Json& config) {
  if (spec.position_rows > 0) return spec.position_rows - spec.position_offset;
  const HfConfig complete = complete_config(config);
  if (family_of(complete).positions == 0) return std::nullopt;
  const double stated = complete.number(kPositions);
  if (stated < 1) complete.refuse(kPositions, "it must be positive");
  constexpr double kLongest = std::numeric_limits<int32_t>::max();  // that a token store can count
  return static_cast<int64_t>(std::min(std::max(stated, stretched_length(complete, stated)), kLongest));
}

}  // namespace upcast
