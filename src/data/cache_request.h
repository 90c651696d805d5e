// Describes a run's data to the Python package, and names their entries in the cache. A name is
// a hash of contents, settings and the package's own source, and never of where a file lies.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "src/data/tokenizer_entry.h"
#include "src/support/json.h"

namespace upcast {

struct StoreRequest {
  std::string key;  // the setting that named the files
  std::vector<std::string> files;
  std::optional<double> held_out_fraction;
  std::string files_hash;
  std::filesystem::path entry;
};

class CacheRequest {
 public:
  // The data is tokenised with the very files that an adapter and a merge get: PreparedTokenizer::files.
  CacheRequest(const Config& config, const ModelFolders& folders, const ModelFacts& facts,
               const TokenizerEntry& tokenizer, const std::string& date);

  // `patterns` are files, globs or hf:// addresses.
  StoreRequest store(const std::string& key, const std::vector<std::string>& patterns,
                     std::optional<double> held_out_fraction) const;

  // Starts Python only if one of the stores is missing.
  void fill(const std::vector<StoreRequest>& stores) const;

 private:
  std::filesystem::path cache_;
  std::filesystem::path model_;
  TokenizerEntry tokenizer_;
  Json settings_;
  std::string tokenizer_hash_;
};

}  // namespace upcast
