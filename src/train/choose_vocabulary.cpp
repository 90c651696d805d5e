#include "src/train/choose_vocabulary.h"

#include <fmt/ranges.h>

#include <set>

#include "src/model/token_tables.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/train/platform.h"

namespace upcast {
namespace {

// How many rows the tables had when a starting adapter was trained, as far as it shows.
int64_t rows_in_adapter(const ModelSpec& spec, const AdapterConfig& adapter, const NamedTensors& tensors) {
  int64_t rows = 0;
  const auto include = [&](const std::vector<int64_t>& ids) {
    for (const int64_t id : ids) rows = std::max(rows, id + 1);
  };
  include(adapter.trainable_token_indices.input_embedding);
  for (const auto& entry : adapter.trainable_token_indices.by_module) include(entry.second);
  for (const std::string& module : {spec.decoder.embedding, spec.head}) {
    const auto table = tensors.find(module + ".weight");
    if (table != tensors.end() && table->second.dim() == 2) rows = std::max(rows, table->second.size(0));
  }
  return rows;
}

std::string listing(const std::vector<int64_t>& ids) {
  constexpr size_t kShown = 10;
  return fmt::format("{}{}", fmt::join(std::span(ids).first(std::min(ids.size(), kShown)), ", "),
                     ids.size() > kShown ? ", ..." : "");
}

// The rows that model.untrained_rows has repaired.
std::vector<int64_t> untrained_rows(const Config& config, const ModelSpec& spec, const BaseSource& source,
                                    const PreparedData& data) {
  const BaseLayout layout(source, config.model.storage);
  std::vector<int64_t> ids =
      negligible_rows(layout, input_table(spec, layout), TokenStore(*data.train).used_ids());
  std::erase_if(ids, [&](int64_t id) {
    return id == spec.padding_row || std::ranges::binary_search(data.tokenizer.new_token_ids, id);
  });
  if (ids.empty()) return ids;

  const std::string found = fmt::format(
      "the training data uses {} token(s) whose embedding rows are nearly zero, and so were never trained "
      "(ids {})",
      ids.size(), listing(ids));
  if (config.model.untrained_rows == UntrainedRows::error) {
    throw InputError(
        "{}. Their gradients can overflow even fp32. model.untrained_rows=repair trains them as new rows",
        found);
  }
  if (config.model.untrained_rows == UntrainedRows::keep) {
    warn("{}. They are kept as they are, and their gradients may overflow", found);
    return {};
  }
  warn("{}. Repairing them: they start near the mean row and train, and the adapter carries them", found);
  return ids;
}

}  // namespace

int64_t rows_at_start(const ModelSpec& spec, const AdapterConfig& adapter, const StartingTensors* start) {
  return std::max(spec.vocabulary, start ? rows_in_adapter(spec, adapter, start->all()) : 0);
}

Vocabulary choose_vocabulary(dist::Job& job, const Config& config, const BaseSource& source,
                             const ModelSpec& spec, const PreparedData& data, const StartingTensors* start) {
  const int64_t rows = std::max(rows_at_start(spec, config.adapter, start), data.tokenizer.size);
  std::set<int64_t> fresh;
  for (int64_t id = spec.vocabulary; id < rows; ++id) fresh.insert(id);
  if (data.train) {
    fresh.insert(data.tokenizer.new_token_ids.begin(), data.tokenizer.new_token_ids.end());
    if (!fresh.empty()) info("Training {} new token row(s); the tables have {} rows", fresh.size(), rows);
    for (const int64_t id : Json::parse(from_rank_zero(job, "checking the embedding's rows", [&] {
           return Json(untrained_rows(config, spec, source, data)).dump();
         }))) {
      fresh.insert(id);
    }
  }
  return {rows, {fresh.begin(), fresh.end()}};
}

}  // namespace upcast
