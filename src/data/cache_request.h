// Describes a run's tokenizer and data to the Python package, and names their entries in the cache. A name is
// a hash of contents, settings and the package's own source, and never of where a file lies.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "src/data/prepare.h"
#include "src/support/json.h"

namespace upcast {

struct StoreRequest {
  std::string key;  // the setting that named the files
  std::vector<std::string> files;
  std::optional<double> held_out_fraction;
  std::filesystem::path entry;
};

class CacheRequest {
 public:
  CacheRequest(const Config& config, const ModelFolders& folders, const ModelFacts& facts);

  // Absent if the model has no tokenizer.
  const std::optional<std::filesystem::path>& tokenizer_entry() const { return tokenizer_entry_; }
  // `patterns` are files, globs or hf:// addresses.
  StoreRequest store(const std::string& key, const std::vector<std::string>& patterns,
                     std::optional<double> held_out_fraction) const;

  // Starts Python only if the tokenizer's entry or one of the stores is missing.
  void fill(const std::vector<StoreRequest>& stores) const;

 private:
  std::filesystem::path cache_;
  Json tokenizer_;
  Json settings_;
  std::string tokenizer_hash_;
  std::optional<std::filesystem::path> tokenizer_entry_;
};

}  // namespace upcast
