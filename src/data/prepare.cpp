#include "src/data/prepare.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <numeric>

#include "src/config/sources.h"
#include "src/data/cache.h"
#include "src/data/generation_config.h"
#include "src/data/store_entry.h"
#include "src/data/store_summary.h"
#include "src/data/tokenizer_entry.h"
#include "src/support/error.h"
#include "src/support/files.h"
#include "src/support/hash.h"
#include "src/support/log.h"

namespace upcast {
namespace {

PreparedTokenizer measured_tokenizer(const Json& facts, int64_t rows) {
  if (!facts.contains("size")) return {};
  for (const Json& note : facts.at("notes")) warn("{}", note.get<std::string>());
  PreparedTokenizer tokenizer{.size = facts.at("size").get<int64_t>()};
  facts.at("start_size").get_to(tokenizer.start_size);
  facts.at("base_size").get_to(tokenizer.base_size);
  facts.at("given_size").get_to(tokenizer.given_size);
  facts.at("renumbered_ids").get_to(tokenizer.renumbered_ids);
  facts.at("like").get_to(tokenizer.like);
  // Do not grow a text-only model's tables just for an image token at the end of its tokenizer,
  // as Gemma 3 has.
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

struct FoundStores {
  std::optional<StoreRef> train;
  std::optional<StoreRef> eval;
  std::string train_files;
  std::vector<std::string> labels;
};

FoundStores find_or_build_stores(Python& python, StoreMaker& maker, const Config& config, DataParts parts) {
  if (parts == DataParts::kTokenizerOnly) return {.labels = config.objective.labels};
  if (config.objective.type != ObjectiveType::sft && config.data.train_on == TrainOn::all) {
    throw InputError(
        "data.train_on=all is for objective.type=sft, and objective.type is {}, which itself says what is "
        "learned. Remove data.train_on.",
        choice_name(config.objective.type));
  }
  const EvalData& eval = config.data.eval;
  const std::vector<DataFile> eval_files = find_data_files(python, "data.eval", files_of(eval.sources));
  std::vector<DataFile> train_files;
  if (parts == DataParts::kTrainAndEval || eval.fraction) {
    require_key(config, "data.train");
    train_files = find_data_files(python, "data.train", files_of(config.data.train), eval_files);
  }
  FoundStores stores{.labels = config.objective.labels};
  if (config.objective.type == ObjectiveType::classify) {
    if (!train_files.empty()) stores.labels = maker.settle_labels("data.train", train_files);
    if (!eval_files.empty()) stores.labels = maker.settle_labels("data.eval", eval_files);
  }
  if (!eval_files.empty()) {
    const StoreEntry entry = maker.find_or_build("data.eval", eval_files, std::nullopt);
    stores.eval = StoreSummary(entry.path, entry.files).require_store("data.eval", /*held_out=*/false);
  }
  if (!train_files.empty()) {
    const StoreEntry entry = maker.find_or_build("data.train", train_files, eval.fraction, stores.eval);
    const StoreSummary summary(entry.path, entry.files);
    if (parts == DataParts::kTrainAndEval) {
      stores.train = summary.require_store("data.train", /*held_out=*/false);
      stores.train_files = entry.files_hash;
    }
    if (eval.fraction) stores.eval = summary.require_store("data.eval", /*held_out=*/true);
  }
  return stores;
}

Json facts_of(const std::optional<StoreRef>& store) {
  return store ? read_entry_facts(store->path.parent_path()) : Json::object();
}

bool needs_the_tokenizer(const std::optional<StoreRef>& store, int64_t rows) {
  return store && (facts_of(store).at("has_text").get<bool>() || TokenStore(*store).largest_id() >= rows);
}

std::optional<int64_t> optional_id(const Json& id) {
  return id.is_null() ? std::nullopt : std::optional(id.get<int64_t>());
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
                       {"class_hints", tokenizer.class_hints},
                       {"size", tokenizer.size},
                       {"new_token_ids", tokenizer.new_token_ids},
                       {"start_size", tokenizer.start_size},
                       {"base_size", tokenizer.base_size},
                       {"given_size", tokenizer.given_size},
                       {"renumbered_ids", tokenizer.renumbered_ids},
                       {"like", tokenizer.like},
                       {"stop_tokens", stop_tokens},
                       {"train", store_to_json(train)},
                       {"eval", store_to_json(eval)},
                       {"train_files", train_files},
                       {"date", date},
                       {"labels", labels},
                       {"pad_token", pad_token ? Json(*pad_token) : Json()},
                       {"eos_token", eos_token ? Json(*eos_token) : Json()}};
  std::string bytes;
  Json::to_cbor(fields, bytes);  // a tokenizer's files need not be text
  return bytes;
}

PreparedData PreparedData::deserialize(const std::string& text) {
  const Json fields = Json::from_cbor(text);
  return {.tokenizer = {.files = fields.at("files").get<Files>(),
                        .class_hints = fields.at("class_hints"),
                        .folder = fields.at("tokenizer").get<std::string>(),
                        .size = fields.at("size").get<int64_t>(),
                        .new_token_ids = fields.at("new_token_ids").get<std::vector<int64_t>>(),
                        .start_size = fields.at("start_size").get<int64_t>(),
                        .base_size = fields.at("base_size").get<int64_t>(),
                        .given_size = fields.at("given_size").get<int64_t>(),
                        .renumbered_ids = fields.at("renumbered_ids").get<std::vector<int64_t>>(),
                        .like = fields.at("like").get<std::map<int64_t, std::vector<int64_t>>>()},
          .train = store_from_json(fields.at("train")),
          .eval = store_from_json(fields.at("eval")),
          .train_files = fields.at("train_files"),
          .stop_tokens = fields.at("stop_tokens").get<std::vector<int64_t>>(),
          .date = fields.at("date"),
          .labels = fields.at("labels").get<std::vector<std::string>>(),
          .pad_token = optional_id(fields.at("pad_token")),
          .eos_token = optional_id(fields.at("eos_token"))};
}

PreparedData find_or_build_data(const Config& config, const ModelFolders& folders, const ModelFacts& facts,
                                const DataRequest& request) {
  const KeptText& kept = request.kept;
  open_cache(config);
  Python python(request.time_limit);
  TokenizerRecipe recipe(config, folders, kept);
  TokenizerFiles tokenizer = recipe.changes_anything()
                                 ? recipe.read(recipe.find_or_build(python, config.cache_dir, /*load=*/true))
                                 : recipe.source();
  PreparedData data;
  if (prints_the_date(tokenizer.files))
    data.date = kept.date.empty() ? local_date(std::time(nullptr)) : kept.date;

  StoreMaker maker(python, config, facts, tokenizer, data.date);
  const auto [train, eval, train_files, labels] = find_or_build_stores(python, maker, config, request.parts);
  data.train = train;
  data.eval = eval;
  data.train_files = train_files;
  data.labels = labels;

  // Export the chat templates that the training data was rendered with, and make the tokens that ended
  // its answers stop tokens.
  const Json trained = facts_of(train);
  recipe.set_templates(trained.value("templates", Json::object()));
  GenerationConfig generation(config, folders, kept);
  const std::optional<std::string> inherited = generation.text();
  generation.add_stop_tokens(trained.value("end_tokens", std::vector<int64_t>()));
  fs::path entry;
  if (!tokenizer.files.empty() && (!kept.tokenizer || recipe.changes_anything())) {
    const int64_t rows = facts.embedding_rows;
    entry = recipe.find_or_build(
        python, config.cache_dir,
        config.objective.scores() || needs_the_tokenizer(train, rows) || needs_the_tokenizer(eval, rows));
    tokenizer = recipe.read(entry);
    const Json made = read_entry_facts(entry);
    if (!kept.tokenizer) data.tokenizer = measured_tokenizer(made, rows);
    generation.add_stop_tokens(made.value("end_tokens", std::vector<int64_t>()));
    if (made.contains("eos_token")) generation.set_end_token(made.at("eos_token").get<int64_t>());
    if (made.contains("pad_token")) generation.set_pad_token(made.at("pad_token").get<int64_t>());
  }
  if (config.objective.scores() && !tokenizer.files.empty()) {
    const Json made = read_entry_facts(recipe.find_or_build(python, config.cache_dir, /*load=*/true));
    data.pad_token = optional_id(made.at("pad_id"));
    data.eos_token = optional_id(made.at("eos_id"));
  }
  data.tokenizer.class_hints = tokenizer.model.dump();
  data.stop_tokens = generation.stop_tokens();
  data.tokenizer.files = std::move(tokenizer.files);
  if (!data.tokenizer.files.empty() && generation.text())
    data.tokenizer.files[kGenerationFile] = *generation.text();
  if (!kept.tokenizer && !entry.empty()) {
    // For the user to inspect, so it holds exactly the files that the outputs get.
    data.tokenizer.folder = generation.text() == inherited
                                ? entry / "files"
                                : cached_folder_of(data.tokenizer.files, config.cache_dir);
  }

  for (const std::optional<StoreRef>& store : {train, eval}) {
    if (store) TokenStore(*store).require_vocabulary(std::max(facts.embedding_rows, data.tokenizer.size));
  }
  return data;
}

PreparedData prepare_data(const Config& config, const ModelFolders& folders, const ModelFacts& facts,
                          const DataRequest& request) {
  PreparedData data = find_or_build_data(config, folders, facts, request);
  const auto report = [](const char* key, const StoreRef& store, bool with_remarks) {
    const StoreSummary summary(store);
    info("{}: {}", key, summary.totals(store));
    if (const auto classes = summary.classes(store)) info("{}: {}", key, *classes);
    if (!with_remarks) return;
    for (const std::string& remark : summary.remarks()) warn("{}: {}", key, remark);
  };
  if (data.train) report("data.train", *data.train, true);
  if (data.train) {
    if (const auto balance = StoreSummary(*data.train).balance_remark(config.objective))
      warn("data.train: {}", *balance);
  }
  // A held-out fraction comes from the same records as data.train.
  if (data.eval) report("data.eval", *data.eval, !data.train || !config.data.eval.fraction);
  if (data.train && data.eval && !config.data.eval.fraction) {
    if (const auto overlap = overlap_remark(*data.train, *data.eval)) warn("data.eval: {}", *overlap);
  }
  return data;
}

}  // namespace upcast
