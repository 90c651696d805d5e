#include "src/data/store_entry.h"

#include <algorithm>
#include <limits>

#include "src/data/cache.h"
#include "src/data/store_summary.h"
#include "src/support/hash.h"
#include "src/support/log.h"

namespace upcast {
namespace {

Hasher hash_of(const std::vector<DataFile>& files) {
  Hasher hasher;
  for (const DataFile& file : files) {
    // Hash the extensions too, as in .csv.gz, because they decide how the contents are parsed.
    const fs::path path(file.path);
    hasher.add(path.stem().extension().string()).add(path.extension().string()).add(file.hash);
  }
  return hasher;
}

void require_unchanged(const FoundSource& found) {
  const auto changed = std::ranges::find_if(found.files, &DataFile::has_changed);
  if (changed == found.files.end()) return;
  throw InputError("{}: {} changed while it was read. Run the command again once it is written.",
                   found.label(), changed->path);
}

}  // namespace

std::string FoundSource::label() const {
  return source_label(key, source.name);
}

std::vector<std::string> FoundSource::paths() const {
  std::vector<std::string> all(files.size());
  std::ranges::transform(files, all.begin(), &DataFile::path);
  return all;
}

std::vector<FoundSource> find_sources(Python& python, const std::string& key,
                                      std::span<const DataSource> sources,
                                      std::span<const FoundSource> evaluation) {
  std::vector<DataFile> evaluated;
  for (const FoundSource& found : evaluation) std::ranges::copy(found.files, std::back_inserter(evaluated));
  std::vector<FoundSource> all;
  for (const DataSource& source : sources)
    all.push_back(
        {key, source, find_data_files(python, source_label(key, source.name), source.files, evaluated)});
  return all;
}

std::string hash_sources(std::span<const FoundSource> sources) {
  if (sources.front().source.name.empty()) return hash_of(sources.front().files).hex();
  Hasher hasher;
  for (const auto& [key, source, files] : sources)
    hasher.add(hash_of(files).hex()).add(source_settings({{"ignore", Json::array()}}, source).dump());
  return hasher.hex();
}

Json source_settings(Json settings, const DataSource& source) {
  if (!source.columns.empty()) settings["columns"] = source.columns;
  for (const std::string& name : source.ignore) settings["ignore"].push_back(name);
  settings["most_records"] = source.limit ? Json(*source.limit) : Json();
  return settings;
}

Json describe_settings(const Config& config, const ModelFacts& facts, const std::string& date) {
  const DataConfig& data = config.data;
  const int64_t context = facts.context.value_or(std::numeric_limits<int32_t>::max());
  const bool is_the_models = !data.max_length || (facts.learned_positions && *data.max_length >= context);
  const int64_t length = is_the_models ? context : *data.max_length;
  return {{"encoder_decoder", facts.encoder_decoder},
          {"objective", choice_name(config.objective.type)},
          {"labels", config.objective.labels},
          {"date", date},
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

StoreMaker::StoreMaker(Python& python, const Config& config, const ModelFacts& facts,
                       const TokenizerFiles& tokenizer, const std::string& date)
    : python_(python),
      cache_(config.cache_dir),
      tokenizer_(tokenizer),
      settings_(describe_settings(config, facts, date)) {
  tokenizer_.files.erase(kGenerationFile);
}

std::vector<std::string> StoreMaker::settle_labels(std::span<const FoundSource> sources) {
  if (settings_.at("labels").empty() && !sources.empty()) {
    const std::string& key = sources.front().key;
    Hasher hasher;
    hasher.add(hash_sources(sources)).add(python_package_hash()).add(settings_.dump()).add(key);
    const fs::path entry = cache_ / "stores" / hasher.hex();
    require_entry(entry, [&](const fs::path&) {
      Json request = {{"task", "find_labels"}, {"key", key}};
      for (const FoundSource& found : sources)
        request["sources"].push_back(
            {{"files", found.paths()}, {"settings", source_settings(settings_, found.source)}});
      const Json labels = python_.run(request);
      std::ranges::for_each(sources, require_unchanged);
      return Json{{"labels", labels}};
    });
    settings_["labels"] = read_entry_facts(entry).at("labels");
  }
  return settings_.at("labels").get<std::vector<std::string>>();
}

fs::path StoreMaker::find_or_build(const FoundSource& found, std::optional<double> held_out_fraction,
                                   const std::optional<StoreRef>& evaluation) {
  const Json settings = source_settings(settings_, found.source);
  Hasher hasher = hash_of(found.files);
  hasher.add(python_package_hash()).add(tokenizer_.hash());
  hasher.add(settings.dump()).add(fmt::to_string(held_out_fraction.value_or(0)));
  Json by_glob = Json::array();
  for (size_t index = 0; index < found.files.size(); ++index) {
    if (found.files[index].by_glob && evaluation) by_glob.push_back(index);
  }
  Json evaluated = Json::array();
  if (!by_glob.empty()) {
    hasher.add(by_glob.dump());
    for (const SourceStore& store : evaluation->sources) {
      hasher.add(store.path.parent_path().filename().string());
      evaluated.push_back(store.path.string());
    }
  }

  fs::path entry = cache_ / "stores" / hasher.hex();
  require_entry(entry, [&](const fs::path& folder) {
    Json facts = python_.run({{"task", "build_store"},
                              {"folder", folder.string()},
                              {"tokenizer", tokenizer_.describe(folder.parent_path() / "tokenizer")},
                              {"settings", settings},
                              {"key", found.label()},
                              {"files", found.paths()},
                              {"fraction", held_out_fraction.value_or(0)},
                              {"by_glob", by_glob},
                              {"evaluation", evaluated},
                              {"terminal_columns", terminal_columns()}});
    require_unchanged(found);
    return facts;
  });
  return entry;
}

}  // namespace upcast
