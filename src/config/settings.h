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

// Those of config.yaml: all but the next.
Json lasting_settings(const Config& config);

// The keys that apply to one command only (KeyRole::command).
Json command_settings(const Config& config);

// Whether checkpoint.allow_changes names `key` or its section.
bool change_allowed(const std::vector<std::string>& allow_changes, std::string_view key);

struct Change {
  std::string key;
  std::string how;  // "was 0, now 1"

  bool is_length() const { return key == "train.max_steps" || key == "train.epochs"; }
};

// The result-changing keys that differ. Paths are not compared: the caller
// compares the contents' fingerprints.
std::vector<Change> changed_settings(const Json& saved, const Json& current);

// Returns `config`, with each result-changing key and location that it does not set taken from `saved`.
// `source` says where `saved` came from, for messages.
Config with_recorded_settings(const Config& config, const Json& saved, std::string_view source);

// Like with_recorded_settings(), for eval, merge and export. The result-changing model.* and adapter.* keys
// always come from `saved`, and it throws InputError if the user set one to another value.
Config with_trained_settings(Config config, const Json& saved, std::string_view source);

// Replaces the adapter section with `adapter`, except for init_from and autocast_adapter_dtype. Throws
// InputError if the user set a key to another value. PEFT saves all-linear as a list of names, so a user's
// all-linear is kept, and any conflict shows later, when the tensors are matched.
void adopt_adapter(Config& config, const AdapterConfig& adapter, std::string_view source);

// Takes PEFT's names for a score head out of modules_to_save, since that head always trains.
void leave_out_score_head(AdapterConfig& adapter);

// The adapter's "type", and the settings of that type that PEFT has too, without the "adapter." prefix.
Json adapter_settings(const AdapterConfig& adapter);
// The inverse of adapter_settings(), with every check of a config file. Absent and null keys take defaults.
AdapterConfig parse_adapter_settings(const Json& settings, std::string_view source);

}  // namespace upcast
