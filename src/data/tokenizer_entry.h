// The tokenizer's entry in the cache: the model's tokenizer with the run's changes, as files.
#pragma once

#include "src/data/prepare.h"
#include "src/support/json.h"

namespace upcast {

struct TokenizerEntry {
  Files files;     // empty if the model has no tokenizer
  fs::path entry;  // empty if the files were not made by the Python package
};

// Starts Python only if the entry is needed and missing.
TokenizerEntry find_or_build_tokenizer(const Config& config, const ModelFolders& folders,
                                       const KeptText& kept);

// The tokenizer and generation config in an adapter's folder. Empty if it has no tokenizer.
Files read_tokenizer_files(const fs::path& folder);

// Describes it to the Python package as a tokenizer to use as it is. Files without an entry are put in the
// cache.
Json describe_kept_tokenizer(const fs::path& cache, const fs::path& model, const TokenizerEntry& tokenizer);

// transformers chooses a tokenizer's class by this, unless its files name one. Empty without a config.json.
std::string model_type_of(const fs::path& folder);

}  // namespace upcast
