#include "src/data/tokenizer_entry.h"

#include "src/data/python.h"
#include "src/formats/model_folder.h"
#include "src/formats/private_paths.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"

namespace upcast {
namespace {

constexpr const char* kGenerationFile = "generation_config.json";
constexpr int64_t kMaxFileBytes = int64_t{1} << 30;

// {"files": {standard name: path}, "model_type": ...}, or null if `place` holds no vocabulary.
Json describe_tokenizer(const fs::path& place) {
  Json files = Json::object();
  if (fs::is_regular_file(place)) {
    files[place.extension() == ".json" ? "tokenizer.json" : "tokenizer.model"] = place.string();
  } else if (fs::is_directory(place)) {
    for (const fs::path& name : tokenizer_files(place)) files[name.string()] = (place / name).string();
  }
  const bool has_vocabulary = files.contains("tokenizer.json") || files.contains("tokenizer.model") ||
                              files.contains("spiece.model") ||
                              (files.contains("vocab.json") && files.contains("merges.txt"));
  return has_vocabulary ? Json{{"files", files}, {"model_type", model_type_of(place)}} : Json();
}

// The text of the generation config that a run starts from, if there is one. A starting adapter's has the
// stop tokens of the template that it brings.
std::optional<std::string> inherited_generation_config(const ModelFolders& folders, const KeptText& kept) {
  if (kept.tokenizer && kept.tokenizer->contains(kGenerationFile)) return kept.tokenizer->at(kGenerationFile);
  const bool from_adapter = fs::exists(folders.tokenizer / "adapter_config.json") &&
                            fs::exists(folders.tokenizer / kGenerationFile);
  const fs::path file = (from_adapter ? folders.tokenizer : folders.model) / kGenerationFile;
  return fs::exists(file) ? std::optional(read_without_private_paths(file)) : std::nullopt;
}

// What generate() reads for a model without a generation config.
Json special_ids(const fs::path& model) {
  Json settings = Json::object();
  if (!fs::exists(model / "config.json")) return settings;
  const Json config = read_model_config(model);
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (config.contains(key)) settings[key] = config.at(key);
  }
  return settings;
}

Json describe_configured_tokenizer(const Config& config, const ModelFolders& folders) {
  const bool separate = !folders.tokenizer.empty() && folders.tokenizer != folders.model;
  Json request = {
      {"own", describe_tokenizer(folders.model)},
      {"other", separate ? describe_tokenizer(folders.tokenizer) : Json()},
      {"start", config.adapter.init_from ? describe_tokenizer(*config.adapter.init_from) : Json()},
      {"new_tokens", config.model.new_tokens},
      {"chat_template", nullptr}};
  if (request.at(separate ? "other" : "own").is_null() && (separate || !config.model.new_tokens.empty())) {
    throw InputError(
        "{}: {} holds no tokenizer (tokenizer.json, tokenizer.model, or vocab.json with merges.txt).",
        separate ? "model.tokenizer" : "model.new_tokens",
        (separate ? folders.tokenizer : folders.model).string());
  }
  return request;
}

std::string hash_request(Json request) {
  const auto by_contents = [](Json& path) { path = hash_file(path.get<std::string>()); };
  for (const char* side : {"own", "other", "start"}) {
    if (request.at(side).is_null()) continue;
    for (Json& path : request.at(side).at("files")) by_contents(path);
  }
  if (!request.at("chat_template").is_null()) by_contents(request.at("chat_template"));
  return Hasher().add(python_package_hash()).add(request.dump()).hex();
}

}  // namespace

std::string model_type_of(const fs::path& folder) {
  if (!fs::exists(folder / "config.json")) return "";
  const Json type = read_model_config(folder).value("model_type", Json());
  return type.is_string() ? type.get<std::string>() : "";
}

Files read_tokenizer_files(const fs::path& folder) {
  Files files;
  if (describe_tokenizer(folder).is_null()) return files;
  std::vector<fs::path> names = tokenizer_files(folder);
  if (fs::exists(folder / kGenerationFile)) names.emplace_back(kGenerationFile);
  for (const fs::path& name : names) {
    const bool holds_settings = name == kGenerationFile || name == "tokenizer_config.json";
    files[name.string()] =
        holds_settings ? read_without_private_paths(folder / name) : read_file(folder / name, kMaxFileBytes);
  }
  return files;
}

Json describe_kept_tokenizer(const fs::path& cache, const fs::path& model, const TokenizerEntry& tokenizer) {
  Json own;
  if (!tokenizer.files.empty()) {
    const fs::path folder =
        (tokenizer.entry.empty() ? cache / "tokenizers" / hash_files(tokenizer.files) : tokenizer.entry) /
        "files";
    for (const auto& [name, contents] : tokenizer.files) {
      if (!tokenizer.entry.empty() || fs::exists(folder / name)) continue;
      make_folders((folder / name).parent_path());
      write_file_atomically(folder / name, contents);
    }
    own = describe_tokenizer(folder);
    own["model_type"] = model_type_of(model);
  }
  return {{"own", own},
          {"other", nullptr},
          {"start", nullptr},
          {"new_tokens", Json::array()},
          {"chat_template", nullptr}};
}

TokenizerEntry find_or_build_tokenizer(const Config& config, const ModelFolders& folders,
                                       const KeptText& kept) {
  if (kept.tokenizer && !kept.new_template && !kept.rewrite) return {*kept.tokenizer};

  Json request = kept.tokenizer ? describe_kept_tokenizer(config.cache_dir, folders.model, {*kept.tokenizer})
                                : describe_configured_tokenizer(config, folders);
  const bool has_tokenizer = !request.at("own").is_null() || !request.at("other").is_null();
  const std::optional<std::string> generation = inherited_generation_config(folders, kept);
  if (const auto& chat_template = kept.tokenizer ? kept.new_template : config.data.chat_template) {
    if (!fs::is_regular_file(*chat_template)) {
      throw InputError("data.chat_template: {} is not a file. It must name a Jinja file.",
                       chat_template->string());
    }
    if (!has_tokenizer) {
      throw InputError(
          "data.chat_template: {} holds no tokenizer (tokenizer.json, tokenizer.model, or vocab.json with "
          "merges.txt).",
          folders.model.string());
    }
    request["chat_template"] = chat_template->string();
    request["generation_config"] =
        generation ? parse_json(*generation, kGenerationFile) : special_ids(folders.model);
  }
  if (!has_tokenizer) return {};

  const fs::path entry = config.cache_dir / "tokenizers" / hash_request(request);
  if (!fs::exists(entry)) {
    run_python({{"task", "fill_cache"},
                {"tokenizer", request},
                {"tokenizer_entry", entry.string()},
                {"stores", Json::array()}});
  }
  TokenizerEntry result{read_tokenizer_files(entry / "files"), entry};
  if (generation) result.files.emplace(kGenerationFile, *generation);
  return result;
}

}  // namespace upcast
