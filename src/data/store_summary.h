// Describes what happened to the records when a token store was built. The counts are saved beside the store,
// so a cached store gives the same report as a new one.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "src/config/config.h"
#include "src/data/token_store.h"
#include "src/support/json.h"

namespace upcast {

class StoreSummary {
 public:
  // `entry` is the store's folder in the cache, and `files` the data as this run names it.
  StoreSummary(const std::filesystem::path& entry, std::vector<std::string> files);
  explicit StoreSummary(const SourceStore& store);

  // Throws an InputError, naming the setting `key`, unless the store has a supervised token.
  SourceStore require_store(std::string_view key, bool held_out) const;

  // "96 examples, 11,520 tokens, 2,304 supervised"
  std::string totals(const SourceStore& store) const;
  // "by class: desirable 40, undesirable 56", if the examples have classes.
  std::optional<std::string> classes(const SourceStore& store) const;
  // One sentence for each way in which records were truncated, dropped or otherwise not taken as they were.
  std::vector<std::string> remarks() const;
  // Whether any record was truncated or dropped.
  bool lost_tokens() const;
  // The first few records, with each side of a pair and any label. Supervised text is coloured, or else
  // stands between [[ and ]].
  std::string samples(bool colour) const;

 private:
  std::string place(const Json& source_and_position) const;

  std::filesystem::path entry_;
  std::vector<std::string> files_;
  Json facts_;
};

// "data.train", or "data.train[NAME]" for a source that has a name.
std::string source_label(std::string_view key, std::string_view name);

// "11,520"
std::string grouped(int64_t number);

// A sentence on classes without examples, or on KTO's weights, if either needs a look. `repeats` says how
// often an epoch goes through each source.
std::optional<std::string> balance_remark(const StoreRef& train, std::span<const double> repeats,
                                          const ObjectiveConfig& objective);

// A sentence on the examples of `eval` whose records are in `train` too, if there are any.
std::optional<std::string> overlap_remark(const StoreRef& train, const StoreRef& eval);

// Examples by length, one line for each range.
std::string length_histogram(std::span<const int32_t> token_counts);

}  // namespace upcast
