// The model families. Each turns its config.json into a ModelSpec, and has one entry in families.cpp.
#pragma once

#include "src/model/settings.h"
#include "src/model/spec.h"

namespace upcast {

// Refuses, by name, a family or a setting that changes the maths and is not supported.
ModelSpec read_model_spec(const Json& config);

// The most tokens that the model was made for, unless it has no such limit. `spec` is that of `config`.
std::optional<int64_t> model_context(const ModelSpec& spec, const Json& config);

namespace families {

// rotary_families.cpp
ModelSpec llama(const Settings& settings);
ModelSpec mistral(const Settings& settings);
ModelSpec qwen2(const Settings& settings);
ModelSpec qwen3(const Settings& settings);
ModelSpec gemma(const Settings& settings);
ModelSpec gemma2(const Settings& settings);
ModelSpec gemma3(const Settings& settings);
ModelSpec mixtral(const Settings& settings);
ModelSpec qwen3_moe(const Settings& settings);
ModelSpec minimax_m2(const Settings& settings);

// table_families.cpp
ModelSpec gpt2(const Settings& settings);
ModelSpec opt(const Settings& settings);
ModelSpec t5(const Settings& settings);

// For the families' own use.
int64_t layer_count(const Settings& settings, const std::string& key, int64_t fallback);
std::optional<int64_t> padding_row(const Settings& settings, std::optional<int64_t> if_absent);

}  // namespace families
}  // namespace upcast
