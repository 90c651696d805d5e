// A token store's entry in the cache. Its name is a hash of contents, settings and the Python package's own
// source, and never of where a file lies.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "src/data/data_files.h"
#include "src/data/tokenizer_entry.h"

namespace upcast {

struct StoreEntry {
  fs::path path;
  std::vector<std::string> files;
  std::string files_hash;
};

class StoreMaker {
 public:
  StoreMaker(Python& python, const Config& config, const ModelFacts& facts, const TokenizerFiles& tokenizer,
             const std::string& date);

  // `key` is the setting that named the files. Python starts only if the entry is missing or damaged. In
  // files that a glob matched, records that are also in `evaluation` are dropped.
  StoreEntry find_or_build(const std::string& key, const std::vector<DataFile>& files,
                           std::optional<double> held_out_fraction,
                           const std::optional<StoreRef>& evaluation = {}) const;

 private:
  Python& python_;
  fs::path cache_;
  TokenizerFiles tokenizer_;
  Json settings_;
};

}  // namespace upcast
