// The part of prepare.h that concerns the model's folder.
#include "src/data/prepare.h"
#include "src/data/python.h"
#include "src/data/tokenizer_entry.h"
#include "src/support/error.h"
#include "src/support/hash.h"

namespace upcast {
namespace {

// A Hub repository often holds the weights in several formats, and much else.
Json hub_patterns(ModelFiles files) {
  if (files == ModelFiles::kConfigOnly)
    return Json::array({"config.json", "adapter_config.json", "hf_quant_config.json"});
  return Json::array({"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
                      "tokenizer.model", "spiece.model", "vocab.json", "merges.txt",
                      "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
                      "additional_chat_templates/*.jinja", "hf_quant_config.json", "adapter_config.json",
                      "*processor_config.json"});
}

fs::path locate(const char* key, const std::string& name, const std::string& revision, ModelFiles files,
                bool weights) {
  if (fs::path(name).is_absolute()) {
    if (!fs::exists(name)) throw InputError("{}: {} does not exist.", key, name);
    return name;
  }
  return Python()
      .run({{"task", "fetch_model"},
            {"key", key},
            {"id", name},
            {"revision", revision},
            {"files", hub_patterns(files)},
            {"weights", weights}})
      .get<std::string>();
}

}  // namespace

std::string ModelFolders::serialize() const {
  return Json::array({model.string(), tokenizer.string()}).dump();
}

ModelFolders ModelFolders::deserialize(const std::string& text) {
  const Json paths = Json::parse(text);
  return {paths.at(0).get<std::string>(), paths.at(1).get<std::string>()};
}

std::string tokenizer_location(const Config& config) {
  const std::optional<fs::path>& adapter = config.adapter.init_from;
  const bool from_adapter = config.model.tokenizer.empty() && adapter && has_tokenizer(*adapter);
  return from_adapter ? adapter->string() : config.model.tokenizer;
}

ModelFolders resolve_model(const Config& config, ModelFiles files) {
  require_key(config, "model.path");
  const ModelConfig& model = config.model;
  ModelFolders folders{
      .model = locate("model.path", model.path, model.revision, files, files == ModelFiles::kAll)};
  if (files == ModelFiles::kConfigOnly) return folders;
  const std::string tokenizer = tokenizer_location(config);
  // model.revision names a commit of the model's repository, and of no other.
  folders.tokenizer = tokenizer.empty() || tokenizer == model.path
                          ? folders.model
                          : locate("model.tokenizer", tokenizer, "main", files, /*weights=*/false);
  return folders;
}

std::string tokenizer_fingerprint(const std::string& location) {
  const fs::path place = locate("model.tokenizer", location, "main", ModelFiles::kAll, /*weights=*/false);
  if (!fs::is_directory(place)) return hash_file(place);
  for (const char* name : {"tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json"}) {
    if (fs::exists(place / name)) return hash_file(place / name);
  }
  return "";
}

}  // namespace upcast
