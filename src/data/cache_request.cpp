#include "src/data/cache_request.h"

#include <glob.h>

#include <algorithm>

#include "src/data/python.h"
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

CacheRequest::CacheRequest(const Config& config, const ModelFolders& folders, const ModelFacts& facts,
                           const TokenizerEntry& tokenizer, const std::string& date)
    : cache_(config.cache_dir),
      model_(folders.model),
      tokenizer_(tokenizer),
      settings_(describe_settings(config.data, facts)) {
  tokenizer_.files.erase("generation_config.json");
  if (!date.empty()) settings_["date"] = date;
  const Files& files = tokenizer_.files;
  tokenizer_hash_ = Hasher()
                        .add(python_package_hash())
                        .add(hash_files(files))
                        .add(files.empty() ? "" : model_type_of(model_))
                        .hex();
}

StoreRequest CacheRequest::store(const std::string& key, const std::vector<std::string>& patterns,
                                 std::optional<double> held_out_fraction) const {
  StoreRequest request{.key = key, .held_out_fraction = held_out_fraction};
  Hasher hasher;
  for (const std::string& pattern : patterns) {
    for (const std::string& file : expand(key, pattern)) {
      // A name's endings, as in .csv.gz, decide how the contents are read.
      const fs::path path(file);
      hasher.add(path.stem().extension().string()).add(path.extension().string()).add(hash_file(path));
      request.files.push_back(file);
    }
  }
  request.files_hash = hasher.hex();
  hasher.add(tokenizer_hash_).add(settings_.dump()).add(fmt::to_string(held_out_fraction.value_or(0)));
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
  if (missing.empty()) return;
  run_python({{"task", "fill_cache"},
              {"tokenizer", describe_kept_tokenizer(cache_, model_, tokenizer_)},
              {"tokenizer_entry", nullptr},
              {"settings", settings_},
              {"stores", missing},
              {"terminal_columns", terminal_columns()}});
}

}  // namespace upcast
