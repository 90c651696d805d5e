// A token store's entry in the cache. Its name is a hash of contents, settings and the Python package's own
// source, and never of where a file lies.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "src/data/data_files.h"
#include "src/data/tokenizer_entry.h"

namespace upcast {

// A source, with the files that it names.
struct FoundSource {
  std::string key;  // the setting that it is in
  DataSource source;
  std::vector<DataFile> files;

  std::string label() const;
  std::vector<std::string> paths() const;
};

// As find_data_files(), for each source.
std::vector<FoundSource> find_sources(Python& python, const std::string& key,
                                      std::span<const DataSource> sources,
                                      std::span<const FoundSource> evaluation = {});

// A hash of the sources' files, and of the settings that only a source can have.
std::string hash_sources(std::span<const FoundSource> sources);

// What the Python package needs to know to turn records into tokens.
Json describe_settings(const Config& config, const ModelFacts& facts, const std::string& date);

// Those `settings`, with the source's own in their place.
Json source_settings(Json settings, const DataSource& source);

class StoreMaker {
 public:
  StoreMaker(Python& python, const Config& config, const ModelFacts& facts, const TokenizerFiles& tokenizer,
             const std::string& date);

  // Returns the entry's folder. Python starts only if it is missing or damaged. In files that a glob matched,
  // records that are also in `evaluation` are dropped.
  fs::path find_or_build(const FoundSource& found, std::optional<double> held_out_fraction,
                         const std::optional<StoreRef>& evaluation = {});

  // A classifier's classes, which must be settled before a store is built. Unless objective.labels names
  // them, they are those of the first `sources` that this is given.
  std::vector<std::string> settle_labels(std::span<const FoundSource> sources);

 private:
  Python& python_;
  fs::path cache_;
  TokenizerFiles tokenizer_;
  Json settings_;
};

}  // namespace upcast
