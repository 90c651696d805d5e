#include "src/data/generation_config.h"

#include <algorithm>

#include "src/data/tokenizer_entry.h"
#include "src/formats/model_folder.h"
#include "src/formats/private_paths.h"

namespace upcast {

GenerationConfig::GenerationConfig(const Config& config, const ModelFolders& folders, const KeptText& kept) {
  fs::path file = folders.model / kGenerationFile;
  for (const fs::path& folder : {folders.tokenizer, config.adapter.init_from.value_or("")}) {
    if (kept.tokenizer || folder.empty()) continue;
    if (fs::exists(folder / "adapter_config.json") && fs::exists(folder / kGenerationFile))
      file = folder / kGenerationFile;
  }
  if (kept.tokenizer && kept.tokenizer->contains(kGenerationFile)) {
    text_ = kept.tokenizer->at(kGenerationFile);
  } else if (fs::exists(file)) {
    text_ = read_without_private_paths(file);
  }

  if (text_) {
    settings_ = parse_json(*text_, file.string());
    if (!settings_.is_object()) throw InputError("{} must hold a JSON object.", file.string());
  } else if (fs::exists(folders.model / "config.json")) {
    // What generate() reads for a model without a generation config.
    const Json model = read_model_config(folders.model);
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}) {
      const Json value = setting_or_text_setting(model, key);
      if (model.contains(key) || !value.is_null()) settings_[key] = value;
    }
  }
}

std::vector<int64_t> GenerationConfig::stop_tokens() const {
  std::vector<int64_t> ids;
  for (const Json& id : settings_.value("eos_token_id", Json())) {  // a number iterates as a list of one
    if (id.is_number_integer()) ids.push_back(id.get<int64_t>());
  }
  return ids;
}

void GenerationConfig::add_stop_tokens(std::span<const int64_t> ids) {
  std::vector<int64_t> stops = stop_tokens();
  std::ptrdiff_t added = 0;
  for (const int64_t id : ids) {
    if (std::ranges::find(stops, id) == stops.end()) stops.insert(stops.begin() + added++, id);
  }
  if (added > 0) set("eos_token_id", stops);
}

void GenerationConfig::set_end_token(int64_t id) {
  std::vector<int64_t> stops = stop_tokens();
  if (!stops.empty() && stops.front() == id) return;
  std::erase(stops, id);
  stops.insert(stops.begin(), id);
  set("eos_token_id", stops);
}

void GenerationConfig::set_pad_token(int64_t id) {
  if (settings_.value("pad_token_id", Json()) != id) set("pad_token_id", id);
}

void GenerationConfig::set(const char* key, const Json& value) {
  settings_[key] = value;
  settings_.erase("_from_model_config");  // with it, transformers would let config.json overrule the file
  text_ = settings_.dump(2) + "\n";
}

}  // namespace upcast
