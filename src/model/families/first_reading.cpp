#include "src/model/families/first_reading.h"

#include "src/model/families/registry.h"

namespace upcast {

Json config_as_first_read(Json config) {
  const Family* family = find_family(config);
  if (family == nullptr) return config;
  const std::string_view type = family->type;
  for (const Synonym& synonym : family->synonyms) {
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
    if (value_of(config, kRotaryShare) == 1) config.erase(kRotaryShare);
    for (const char* key : {"rope_parameters", "rope_scaling"}) {
      if (value_of(value_of(config, key), kRotaryShare) == 1) config[key].erase(kRotaryShare);
    }
  }
  return config;
}

}  // namespace upcast
