// A model family: everything that Upcast knows about one model_type. Each is a function in a file of this
// folder, and a line in registry.cpp.
#pragma once

#include <string_view>

#include "src/model/families/hf_config.h"
#include "src/model/families/spellings.h"
#include "src/model/spec.h"

namespace upcast {

struct Family {
  std::string_view type;    // config.json's model_type
  std::string_view models;  // for docs/models.md
  // transformers' class, which a merge writes into `architectures` for the readers that go by that. Empty:
  // the config's own entry stays.
  std::string_view architecture;
  // Refuses, by name, every setting that changes the maths and is not implemented. Where a setting is absent,
  // its default is that of the family's config class in transformers.
  ModelSpec (*read)(const HfConfig& config);

  int64_t positions = 0;  // with RoPE: transformers' default for max_position_embeddings
  // max_position_embeddings already counts the factor of a linear RoPE scaling.
  bool positions_count_scaling = false;
  // Whether it reads `sliding_window`. Otherwise a config whose window would matter is refused.
  bool has_windows = false;

  // Makes the spellings of each value in config.json agree (spellings.h). `synonyms` are settled after it.
  void (*settle)(Json& config) = settle_rope;
  std::vector<Synonym> synonyms;
  // Refuses what the config states and transformers would ignore, beyond contradictions.h. May be null.
  void (*refuse_contradictions)(const ModelSpec& spec, const HfConfig& config) = nullptr;
};

}  // namespace upcast
