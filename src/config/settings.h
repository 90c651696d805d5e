// The settings that a checkpoint or an adapter records, as a flat JSON object from dotted key to value.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "src/config/config.h"
#include "src/support/json.h"

namespace upcast {

// The result-changing keys, and the locations of the model, tokenizer and data.
Json result_settings(const Config& config);

// Whether checkpoint.allow_changes names `key` or its section.
bool change_allowed(const std::vector<std::string>& allow_changes, std::string_view key);

// One line for each result-changing key that differs and is not allowed to: "train.seed: was 0, now 1".
// Locations are not compared; contents are, by their fingerprints.
std::vector<std::string> changed_settings(const Json& saved, const Json& current,
                                          const std::vector<std::string>& allow_changes);

// For eval, merge and export: takes the model and adapter sections from `saved`, and refuses a key that the
// user set to another value. A location that `config` already has is kept. `source` names `saved` in
// messages.
void adopt_trained_settings(Config& config, const Json& saved, std::string_view source);

// Replaces the adapter section, except init_from and autocast_adapter_dtype, with the same refusal. PEFT
// saves all-linear as a list of names, so a user's all-linear is kept: only the tensors can show that it
// conflicts.
void adopt_adapter(Config& config, const AdapterConfig& adapter, std::string_view source);

// The keys of the adapter's type that PEFT shares, and "type", without the section's name.
Json adapter_settings(const AdapterConfig& adapter);
// The reverse, with every check of a config file. Absent and null keys take their defaults.
AdapterConfig parse_adapter_settings(const Json& settings, std::string_view source);

}  // namespace upcast
