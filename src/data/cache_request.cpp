#include "src/data/cache_request.h"

#include <glob.h>

#include <algorithm>

#include "src/data/python.h"
#include "src/formats/model_folder.h"
#include "src/support/error.h"
#include "src/support/files.h"
#include "src/support/hash.h"
#include "src/support/log.h"

namespace upcast {
namespace {

// In byte order, whatever the locale.
std::vector<std::string> matching_files(const std::string& pattern) {
  glob_t found{};
  std::vector<std::string> paths;
  if (glob(pattern.c_str(), GLOB_NOSORT | GLOB_BRACE, nullptr, &found) == 0) {
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  }
  globfree(&found);
  std::erase_if(paths, [](const std::string& path) { return fs::is_directory(path); });
  std::ranges::sort(paths);
  return paths;
}

std::vector<std::string> expand(const std::string& key, const std::string& pattern) {
  if (pattern.starts_with("hf://")) {
    return run_python({{"task", "fetch_data"}, {"address", pattern}}).get<std::vector<std::string>>();
  }
  if (fs::is_regular_file(pattern)) return {pattern};
  if (fs::is_directory(pattern)) {
    throw InputError("{}: {} is a folder. Name its files, with a glob such as {}.", key, pattern,
                     (fs::path(pattern) / "*.jsonl").string());
  }
  if (fs::exists(pattern))
    throw InputError("{}: {} is not a regular file. Save the data to one.", key, pattern);
  if (pattern.find("**") != std::string::npos) {
    throw InputError("{}: the glob {} uses **. Write one * for each level of folders.", key, pattern);
  }
  std::vector<std::string> files = matching_files(pattern);
  if (files.empty()) {
    const bool is_glob = pattern.find_first_of("*?[{") != std::string::npos;
    throw InputError("{}: {} {}.", key, pattern, is_glob ? "matches no file" : "does not exist");
  }
  return files;
}

// {"files": {standard name: path}, "model_type": ...}, or null if `place` holds no vocabulary.
Json describe_tokenizer(const fs::path& place) {
  Json files = Json::object();
  Json model_type = "";
  if (fs::is_regular_file(place)) {
    files[place.extension() == ".json" ? "tokenizer.json" : "tokenizer.model"] = place.string();
  } else if (fs::is_directory(place)) {
    for (const fs::path& name : tokenizer_files(place)) files[name.string()] = (place / name).string();
    if (fs::exists(place / "config.json"))
      model_type = read_model_config(place).value("model_type", model_type);
  }
  const bool has_vocabulary = files.contains("tokenizer.json") || files.contains("tokenizer.model") ||
                              files.contains("spiece.model") ||
                              (files.contains("vocab.json") && files.contains("merges.txt"));
  return has_vocabulary ? Json{{"files", files}, {"model_type", model_type}} : Json();
}

// What generate() would read for this model.
Json generation_config(const fs::path& model) {
  if (fs::exists(model / "generation_config.json")) return read_json(model / "generation_config.json");
  Json settings = Json::object();
  if (!fs::exists(model / "config.json")) return settings;
  const Json config = read_model_config(model);
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (config.contains(key)) settings[key] = config.at(key);
  }
  return settings;
}

std::string hash_tokenizer(Json tokenizer) {
  const auto by_contents = [](Json& path) { path = hash_file(path.get<std::string>()); };
  for (const char* side : {"own", "other", "start"}) {
    if (tokenizer.at(side).is_null()) continue;
    for (Json& path : tokenizer.at(side).at("files")) by_contents(path);
  }
  if (!tokenizer.at("chat_template").is_null()) by_contents(tokenizer.at("chat_template"));

  std::vector<fs::path> source;
  for (const auto& file : fs::directory_iterator(python_package())) {
    if (file.path().extension() == ".py") source.push_back(file.path());
  }
  std::ranges::sort(source);
  Hasher hasher;
  for (const fs::path& file : source) hasher.add(hash_file(file));
  return hasher.add(tokenizer.dump()).hex();
}

Json describe_settings(const DataConfig& data, const ModelFacts& facts) {
  const int64_t max_length = std::min(data.max_length, facts.position_limit.value_or(data.max_length));
  return {{"encoder_decoder", facts.encoder_decoder},
          {"columns", data.columns},
          {"template_kwargs", parse_json(data.template_kwargs, "data.template_kwargs")},
          {"train_on", choice_name(data.train_on)},
          {"max_length", max_length},
          {"length_is_the_models", max_length == facts.position_limit},
          {"max_target_length", data.max_target_length.value_or(max_length)},
          {"overlong", choice_name(data.overlong)}};
}

}  // namespace

CacheRequest::CacheRequest(const Config& config, const ModelFolders& folders, const ModelFacts& facts)
    : cache_(config.cache_dir), settings_(describe_settings(config.data, facts)) {
  const bool separate = !folders.tokenizer.empty() && folders.tokenizer != folders.model;
  const auto& chat_template = config.data.chat_template;
  if (chat_template && !fs::is_regular_file(*chat_template)) {
    throw InputError("data.chat_template: {} is not a file. It must name a Jinja file.",
                     chat_template->string());
  }
  tokenizer_ = {{"own", describe_tokenizer(folders.model)},
                {"other", separate ? describe_tokenizer(folders.tokenizer) : Json()},
                {"start", config.adapter.init_from ? describe_tokenizer(*config.adapter.init_from) : Json()},
                {"new_tokens", config.model.new_tokens},
                {"chat_template", chat_template ? Json(chat_template->string()) : Json()},
                {"generation_config", chat_template ? generation_config(folders.model) : Json()}};
  tokenizer_hash_ = hash_tokenizer(tokenizer_);

  if (!tokenizer_.at(separate ? "other" : "own").is_null()) {
    tokenizer_entry_ = cache_ / "tokenizers" / tokenizer_hash_;
  } else if (separate || chat_template || !config.model.new_tokens.empty()) {
    throw InputError(
        "{}: {} holds no tokenizer (tokenizer.json, tokenizer.model, or vocab.json with merges.txt).",
        separate        ? "model.tokenizer"
        : chat_template ? "data.chat_template"
                        : "model.new_tokens",
        (separate ? folders.tokenizer : folders.model).string());
  }
}

StoreRequest CacheRequest::store(const std::string& key, const std::vector<std::string>& patterns,
                                 std::optional<double> held_out_fraction) const {
  StoreRequest request{.key = key, .held_out_fraction = held_out_fraction};
  Hasher hasher;
  hasher.add(tokenizer_hash_).add(settings_.dump()).add(fmt::to_string(held_out_fraction.value_or(0)));
  for (const std::string& pattern : patterns) {
    for (const std::string& file : expand(key, pattern)) {
      // A name's endings, as in .csv.gz, decide how the contents are read.
      const fs::path path(file);
      hasher.add(path.stem().extension().string()).add(path.extension().string()).add(hash_file(path));
      request.files.push_back(file);
    }
  }
  request.entry = cache_ / "stores" / hasher.hex();
  return request;
}

void CacheRequest::fill(const std::vector<StoreRequest>& stores) const {
  Json missing = Json::array();
  for (const StoreRequest& store : stores) {
    const auto same = [&](const Json& other) { return other.at("entry") == store.entry.string(); };
    if (fs::exists(store.entry) || std::any_of(missing.begin(), missing.end(), same)) continue;
    missing.push_back({{"key", store.key},
                       {"files", store.files},
                       {"fraction", store.held_out_fraction.value_or(0)},
                       {"entry", store.entry.string()}});
  }
  const bool lacks_tokenizer = tokenizer_entry_ && !fs::exists(*tokenizer_entry_);
  if (missing.empty() && !lacks_tokenizer) return;
  run_python({{"task", "fill_cache"},
              {"tokenizer", tokenizer_},
              {"tokenizer_entry", lacks_tokenizer ? Json(tokenizer_entry_->string()) : Json()},
              {"settings", settings_},
              {"stores", missing},
              {"terminal_columns", terminal_columns()}});
}

}  // namespace upcast
