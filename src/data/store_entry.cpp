#include "src/data/store_entry.h"

#include <algorithm>
#include <limits>

#include "src/data/cache.h"
#include "src/support/hash.h"
#include "src/support/log.h"

namespace upcast {
namespace {

Json describe_settings(const DataConfig& data, const ModelFacts& facts) {
  const int64_t context = facts.context.value_or(std::numeric_limits<int32_t>::max());
  const bool is_the_models = !data.max_length || (facts.learned_positions && *data.max_length >= context);
  const int64_t length = is_the_models ? context : *data.max_length;
  return {{"encoder_decoder", facts.encoder_decoder},
          {"format", choice_name(data.format)},
          {"text_unit", choice_name(data.text_unit)},
          {"columns", data.columns},
          {"ignore", data.ignore},
          {"template_kwargs", parse_json(data.template_kwargs, "data.template_kwargs")},
          {"train_on", choice_name(data.train_on)},
          {"max_length", length},
          {"window", data.max_length ? length : std::min(length, DataConfig::kUsualLength)},
          {"length_is_the_models", is_the_models && facts.context},
          {"max_target_length", data.max_target_length.value_or(length)},
          {"overlong", choice_name(data.overlong)}};
}

}  // namespace

StoreMaker::StoreMaker(Python& python, const Config& config, const ModelFacts& facts,
                       const TokenizerFiles& tokenizer, const std::string& date)
    : python_(python),
      cache_(config.cache_dir),
      tokenizer_(tokenizer),
      settings_(describe_settings(config.data, facts)) {
  tokenizer_.files.erase(kGenerationFile);
  if (!date.empty()) settings_["date"] = date;
}

StoreEntry StoreMaker::find_or_build(const std::string& key, const std::vector<DataFile>& files,
                                     std::optional<double> held_out_fraction,
                                     const std::optional<StoreRef>& evaluation) const {
  StoreEntry store;
  Hasher hasher;
  Json by_glob = Json::array();
  for (const DataFile& file : files) {
    // Hash the extensions too, as in .csv.gz, because they decide how the contents are parsed.
    const fs::path path(file.path);
    hasher.add(path.stem().extension().string()).add(path.extension().string()).add(file.hash);
    if (file.by_glob && evaluation) by_glob.push_back(store.files.size());
    store.files.push_back(file.path);
  }
  store.files_hash = hasher.hex();
  hasher.add(python_package_hash()).add(tokenizer_.hash());
  hasher.add(settings_.dump()).add(fmt::to_string(held_out_fraction.value_or(0)));
  if (!by_glob.empty()) hasher.add(by_glob.dump()).add(evaluation->path.parent_path().filename().string());
  store.path = cache_ / "stores" / hasher.hex();

  require_entry(store.path, [&](const fs::path& folder) {
    Json facts = python_.run({{"task", "build_store"},
                              {"folder", folder.string()},
                              {"tokenizer", tokenizer_.describe(folder.parent_path() / "tokenizer")},
                              {"settings", settings_},
                              {"key", key},
                              {"files", store.files},
                              {"fraction", held_out_fraction.value_or(0)},
                              {"by_glob", by_glob},
                              {"evaluation", evaluation ? evaluation->path.string() : ""},
                              {"terminal_columns", terminal_columns()}});
    if (const auto changed = std::ranges::find_if(files, &DataFile::has_changed); changed != files.end()) {
      throw InputError("{}: {} changed while it was read. Run the command again once it is written.", key,
                       changed->path);
    }
    return facts;
  });
  return store;
}

}  // namespace upcast
