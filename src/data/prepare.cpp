#include "src/data/prepare.h"

#include <algorithm>
#include <numeric>

#include "src/data/cache_request.h"
#include "src/data/store_summary.h"
#include "src/support/files.h"
#include "src/support/log.h"

namespace upcast {
namespace {

PreparedTokenizer read_tokenizer(const fs::path& entry, int64_t rows) {
  const Json facts = read_entry_facts(entry);
  for (const Json& note : facts.at("notes")) warn("{}", note.get<std::string>());
  PreparedTokenizer tokenizer{.folder = entry / "files", .size = facts.at("size").get<int64_t>()};
  facts.at("start_size").get_to(tokenizer.start_size);
  facts.at("base_size").get_to(tokenizer.base_size);
  facts.at("given_size").get_to(tokenizer.given_size);
  facts.at("renumbered_ids").get_to(tokenizer.renumbered_ids);
  // A last token that stands for an image is no reason to grow a text model.
  if (facts.at("text_size") <= rows) tokenizer.size = std::min(tokenizer.size, rows);
  const int64_t first_new = std::min({facts.at("inherited_size").get<int64_t>(), rows, tokenizer.size});
  tokenizer.new_token_ids.resize(tokenizer.size - first_new);
  std::iota(tokenizer.new_token_ids.begin(), tokenizer.new_token_ids.end(), first_new);
  return tokenizer;
}

Json store_to_json(const std::optional<StoreRef>& store) {
  if (!store) return {};
  return {{"path", store->path.string()}, {"sources", store->sources}, {"fingerprint", store->fingerprint}};
}

std::optional<StoreRef> store_from_json(const Json& store) {
  if (store.is_null()) return std::nullopt;
  return StoreRef{store.at("path").get<std::string>(), store.at("sources").get<std::vector<std::string>>(),
                  store.at("fingerprint").get<std::string>()};
}

}  // namespace

std::string PreparedData::serialize() const {
  const Json fields = {{"tokenizer", tokenizer.folder.string()},
                       {"size", tokenizer.size},
                       {"new_token_ids", tokenizer.new_token_ids},
                       {"start_size", tokenizer.start_size},
                       {"base_size", tokenizer.base_size},
                       {"given_size", tokenizer.given_size},
                       {"renumbered_ids", tokenizer.renumbered_ids},
                       {"train", store_to_json(train)},
                       {"eval", store_to_json(eval)}};
  return fields.dump();
}

PreparedData PreparedData::deserialize(const std::string& text) {
  const Json fields = Json::parse(text);
  return {.tokenizer = {.folder = fields.at("tokenizer").get<std::string>(),
                        .size = fields.at("size").get<int64_t>(),
                        .new_token_ids = fields.at("new_token_ids").get<std::vector<int64_t>>(),
                        .start_size = fields.at("start_size").get<int64_t>(),
                        .base_size = fields.at("base_size").get<int64_t>(),
                        .given_size = fields.at("given_size").get<int64_t>(),
                        .renumbered_ids = fields.at("renumbered_ids").get<std::vector<int64_t>>()},
          .train = store_from_json(fields.at("train")),
          .eval = store_from_json(fields.at("eval"))};
}

PreparedData find_or_build_data(const Config& config, const ModelFolders& folders, const ModelFacts& facts,
                                DataParts parts) {
  const EvalData& eval = config.data.eval;
  const bool wants_train = parts == DataParts::kTrainAndEval;
  const bool wants_eval = parts != DataParts::kTokenizerOnly && (eval.fraction || !eval.files.empty());

  const CacheRequest cache(config, folders, facts);
  std::vector<StoreRequest> stores;  // training reads the first, and evaluation the last
  if (wants_train || (wants_eval && eval.fraction)) {
    require_key(config, "data.train");
    stores.push_back(cache.store("data.train", config.data.train, eval.fraction));
  }
  if (wants_eval && !eval.fraction) stores.push_back(cache.store("data.eval", eval.files, std::nullopt));
  cache.fill(stores);

  PreparedData data;
  if (cache.tokenizer_entry())
    data.tokenizer = read_tokenizer(*cache.tokenizer_entry(), facts.embedding_rows);
  const auto checked = [&](const char* key, const StoreRequest& request, bool held_out) {
    StoreRef store = StoreSummary(request.entry, request.files).require_store(key, held_out);
    TokenStore(store).require_vocabulary(std::max(facts.embedding_rows, data.tokenizer.size));
    return store;
  };
  if (wants_train) data.train = checked("data.train", stores.front(), false);
  if (wants_eval) data.eval = checked("data.eval", stores.back(), eval.fraction.has_value());
  return data;
}

PreparedData prepare_data(const Config& config, const ModelFolders& folders, const ModelFacts& facts,
                          DataParts parts) {
  PreparedData data = find_or_build_data(config, folders, facts, parts);
  const auto report = [](const char* key, const StoreRef& store, bool with_remarks) {
    const StoreSummary summary(store);
    info("{}: {}", key, summary.totals(store));
    if (!with_remarks) return;
    for (const std::string& remark : summary.remarks()) warn("{}: {}", key, remark);
  };
  if (data.train) report("data.train", *data.train, true);
  // A held-out fraction comes from the same records as data.train.
  if (data.eval) report("data.eval", *data.eval, !data.train || !config.data.eval.fraction);
  return data;
}

}  // namespace upcast
