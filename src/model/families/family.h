// A model family: everything that Upcast knows about one model_type. Each is a function in a file of this
// folder, and a line in registry.cpp.
#pragma once

#include <string_view>

#include "src/base/source.h"
#include "src/model/families/hf_config.h"
#include "src/model/families/spellings.h"
#include "src/model/spec.h"

namespace upcast {

// A model for images or sound around a text model, which another family reads from its `text_config`.
struct Wrapper {
  std::vector<std::string_view> text_types;  // those that it may hold. The first is the default
  bool tied = true;                          // its default for tie_word_embeddings, which is its own setting
  std::vector<std::string> towers;           // for ModelSpec::other_modules
};

struct Family {
  std::string_view type;    // config.json's model_type
  std::string_view models;  // for docs/models.md
  // transformers' class, which a merge writes into `architectures` for the readers that go by that. Empty:
  // the config's own entry stays.
  std::string_view architecture;
  // Refuses, by name, every setting that changes the maths and is not implemented. Where a setting is absent,
  // its default is that of the family's config class in transformers.
  ModelSpec (*read)(const HfConfig& config) = nullptr;
  std::optional<Wrapper> wrapper;  // in place of `read`
  std::vector<Renaming> renamings = {kWithoutHead};

  int64_t positions = 0;  // transformers' default for max_position_embeddings, unless a table limits them
  // max_position_embeddings already counts the factor of a linear RoPE scaling.
  bool positions_count_scaling = false;
  // Whether it reads `sliding_window`. Otherwise a config whose window would matter is refused.
  bool has_windows = false;
  bool has_rope_by_layer_type = false;
  bool reads_per_layer_config = false;

  // Makes the spellings of each value in config.json agree (spellings.h). `synonyms` are settled after it.
  void (*settle)(Json& config) = settle_rope;
  std::vector<Synonym> synonyms;
  // Refuses what the config states and transformers would ignore, beyond contradictions.h. May be null.
  void (*refuse_contradictions)(const ModelSpec& spec, const HfConfig& config) = nullptr;
};

// Of wrappers whose files keep the text model and its head under "language_model".
inline std::vector<Renaming> nested_language_model() {
  return {{"model.language_model.", "language_model.model."},
          {"lm_head.", "language_model.lm_head."},
          kWithoutHead};
}

}  // namespace upcast
