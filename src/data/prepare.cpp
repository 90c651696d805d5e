#include "src/data/prepare.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <numeric>

#include "src/data/cache_request.h"
#include "src/data/store_summary.h"
#include "src/data/tokenizer_entry.h"
#include "src/support/error.h"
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

bool prints_the_date(const Files& tokenizer) {
  return std::ranges::any_of(tokenizer, [](const auto& file) {
    const bool holds_templates =
        file.first.find("chat_template") != std::string::npos || file.first == "tokenizer_config.json";
    return holds_templates && file.second.find("strftime_now") != std::string::npos;
  });
}

// Token stores are the training data in another form. A cache_dir that the user chose may be meant for
// sharing.
void keep_default_cache_private(const Config& config) {
  if (config.cache_dir != default_cache_dir(config.output)) return;
  const bool is_new = !fs::exists(config.cache_dir);
  const fs::path stores = config.cache_dir / "stores";
  const auto restrict = [](const fs::path& folder) {
    make_folders(folder);
    constexpr fs::perms kOthers = fs::perms::group_all | fs::perms::others_all;
    if ((fs::status(folder).permissions() & kOthers) == fs::perms::none) return;
    std::error_code error;
    fs::permissions(folder, kOthers, fs::perm_options::remove, error);
    if (!error) return;
    throw InputError("cannot keep other users out of the cache {}: {}. Name a cache of your own in cache_dir",
                     folder.string(), error.message());
  };
  if (is_new || config.cache_dir.filename() == "upcast") restrict(config.cache_dir);
  restrict(stores);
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

std::string local_date(std::time_t time) {
  std::tm parts{};
  localtime_r(&time, &parts);
  return fmt::format("{:%Y-%m-%d}", parts);
}

std::string PreparedData::serialize() const {
  const Json fields = {{"tokenizer", tokenizer.folder.string()},
                       {"files", tokenizer.files},
                       {"size", tokenizer.size},
                       {"new_token_ids", tokenizer.new_token_ids},
                       {"start_size", tokenizer.start_size},
                       {"base_size", tokenizer.base_size},
                       {"given_size", tokenizer.given_size},
                       {"renumbered_ids", tokenizer.renumbered_ids},
                       {"train", store_to_json(train)},
                       {"eval", store_to_json(eval)},
                       {"train_files", train_files},
                       {"date", date}};
  std::string bytes;
  Json::to_cbor(fields, bytes);  // a tokenizer's files need not be text
  return bytes;
}

PreparedData PreparedData::deserialize(const std::string& text) {
  const Json fields = Json::from_cbor(text);
  return {.tokenizer = {.files = fields.at("files").get<Files>(),
                        .folder = fields.at("tokenizer").get<std::string>(),
                        .size = fields.at("size").get<int64_t>(),
                        .new_token_ids = fields.at("new_token_ids").get<std::vector<int64_t>>(),
                        .start_size = fields.at("start_size").get<int64_t>(),
                        .base_size = fields.at("base_size").get<int64_t>(),
                        .given_size = fields.at("given_size").get<int64_t>(),
                        .renumbered_ids = fields.at("renumbered_ids").get<std::vector<int64_t>>()},
          .train = store_from_json(fields.at("train")),
          .eval = store_from_json(fields.at("eval")),
          .train_files = fields.at("train_files"),
          .date = fields.at("date")};
}

PreparedData find_or_build_data(const Config& config, const ModelFolders& folders, const ModelFacts& facts,
                                DataParts parts, const KeptText& kept) {
  const EvalData& eval = config.data.eval;
  const bool wants_train = parts == DataParts::kTrainAndEval;
  const bool wants_eval = parts != DataParts::kTokenizerOnly && config.evaluates();

  keep_default_cache_private(config);
  const TokenizerEntry tokenizer = find_or_build_tokenizer(config, folders, kept);
  PreparedData data;
  if (!kept.tokenizer && !tokenizer.entry.empty())
    data.tokenizer = read_tokenizer(tokenizer.entry, facts.embedding_rows);
  data.tokenizer.files = tokenizer.files;
  data.date = !prints_the_date(tokenizer.files) ? ""
              : kept.date.empty()               ? local_date(std::time(nullptr))
                                                : kept.date;

  const CacheRequest cache(config, folders, facts, tokenizer, data.date);
  std::vector<StoreRequest> stores;  // training reads the first, and evaluation the last
  if (wants_train || (wants_eval && eval.fraction)) {
    require_key(config, "data.train");
    stores.push_back(cache.store("data.train", config.data.train, eval.fraction));
  }
  if (wants_eval && !eval.fraction) stores.push_back(cache.store("data.eval", eval.files, std::nullopt));
  cache.fill(stores);

  const auto checked = [&](const char* key, const StoreRequest& request, bool held_out) {
    StoreRef store = StoreSummary(request.entry, request.files).require_store(key, held_out);
    TokenStore(store).require_vocabulary(std::max(facts.embedding_rows, data.tokenizer.size));
    return store;
  };
  if (wants_train) {
    data.train = checked("data.train", stores.front(), false);
    data.train_files = stores.front().files_hash;
  }
  if (wants_eval) data.eval = checked("data.eval", stores.back(), eval.fraction.has_value());
  return data;
}

PreparedData prepare_data(const Config& config, const ModelFolders& folders, const ModelFacts& facts,
                          DataParts parts, const KeptText& kept) {
  PreparedData data = find_or_build_data(config, folders, facts, parts, kept);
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
