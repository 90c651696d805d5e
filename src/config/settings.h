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

// The keys that belong to one command.
Json command_settings(const Config& config);

// Whether checkpoint.allow_changes names `key` or its section.
bool change_allowed(const std::vector<std::string>& allow_changes, std::string_view key);

struct Change {
  std::string key;
  std::string how;  // "was 0, now 1"

  bool is_length() const { return key == "train.max_steps" || key == "train.epochs"; }
};

// The result-changing keys that differ. Locations are not compared; contents are, by their fingerprints.
std::vector<Change> changed_settings(const Json& saved, const Json& current);

// `config`, with the recorded value of each result-changing key and location that it does not name.
// `source` names `saved` in messages.
Config with_recorded_settings(const Config& config, const Json& saved, std::string_view source);

// For eval, merge and export. The same, but the model and the adapter are always those that were trained: a
// key of theirs that the user set to another value is refused.
Config with_trained_settings(Config config, const Json& saved, std::string_view source);

// Replaces the adapter section, except init_from and autocast_adapter_dtype, with the same refusal. PEFT
// saves all-linear as a list of names, so a user's all-linear is kept: only the tensors can show that it
// conflicts.
void adopt_adapter(Config& config, const AdapterConfig& adapter, std::string_view source);

// The keys of the adapter's type that PEFT shares, and "type", without the section's name.
Json adapter_settings(const AdapterConfig& adapter);
// The reverse, with every check of a config file. Absent and null keys take their defaults.
AdapterConfig parse_adapter_settings(const Json& settings, std::string_view source);

}  // namespace upcast
