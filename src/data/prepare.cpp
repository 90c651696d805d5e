#include "src/data/prepare.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <numeric>

#include "src/data/batching.h"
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
  const std::vector<FoundSource> eval_sources = find_sources(python, "data.eval", eval.sources);
  std::vector<FoundSource> train_sources;
  if (parts == DataParts::kTrainAndEval || eval.fraction) {
    require_key(config, "data.train");
    train_sources = find_sources(python, "data.train", config.data.train, eval_sources);
  }
  FoundStores stores{.labels = config.objective.labels};
  if (config.objective.type == ObjectiveType::classify)
    stores.labels = maker.settle_labels(train_sources.empty() ? eval_sources : train_sources);

  const auto add = [](std::optional<StoreRef>& store, const fs::path& entry, const FoundSource& found,
                      bool held_out) {
    if (!store) store.emplace();
    const std::string label = held_out ? source_label("data.eval", found.source.name) : found.label();
    store->sources.push_back(StoreSummary(entry, found.paths()).require_store(label, held_out));
    store->sources.back().name = found.source.name;
  };
  for (const FoundSource& found : eval_sources)
    add(stores.eval, maker.find_or_build(found, std::nullopt), found, /*held_out=*/false);
  for (const FoundSource& found : train_sources) {
    const fs::path entry =
        maker.find_or_build(found, eval.fraction, eval.fraction ? std::nullopt : stores.eval);
    if (parts == DataParts::kTrainAndEval) add(stores.train, entry, found, /*held_out=*/false);
    if (eval.fraction) add(stores.eval, entry, found, /*held_out=*/true);
  }
  if (stores.train) stores.train_files = hash_sources(train_sources);
  // What is held out of a lone source needs no curve besides eval_loss.
  if (eval.fraction && train_sources.size() == 1) stores.eval->sources.front().name.clear();
  return stores;
}

// Those of each source.
std::vector<Json> facts_of(const std::optional<StoreRef>& store) {
  std::vector<Json> facts;
  for (const SourceStore& source : store.value_or(StoreRef()).sources)
    facts.push_back(read_entry_facts(source.path.parent_path()));
  return facts;
}

bool needs_the_tokenizer(const std::optional<StoreRef>& store, int64_t rows) {
  const auto has_text = [](const Json& facts) { return facts.at("has_text").get<bool>(); };
  return store && (std::ranges::any_of(facts_of(store), has_text) || TokenStore(*store).largest_id() >= rows);
}

std::optional<int64_t> optional_id(const Json& id) {
  return id.is_null() ? std::nullopt : std::optional(id.get<int64_t>());
}

Json store_to_json(const std::optional<StoreRef>& store) {
  Json sources;
  for (const auto& [path, files, fingerprint, name] : store.value_or(StoreRef()).sources)
    sources.push_back(
        {{"path", path.string()}, {"files", files}, {"fingerprint", fingerprint}, {"name", name}});
  return sources;
}

std::optional<StoreRef> store_from_json(const Json& sources) {
  if (sources.is_null()) return std::nullopt;
  StoreRef store;
  for (const Json& source : sources) {
    store.sources.push_back(
        {source.at("path").get<std::string>(), source.at("files").get<std::vector<std::string>>(),
         source.at("fingerprint").get<std::string>(), source.at("name").get<std::string>()});
  }
  return store;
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
  GenerationConfig generation(config, folders, kept);
  const std::optional<std::string> inherited = generation.text();
  Json templates = Json::object();
  for (const Json& trained : facts_of(train)) {
    templates.update(trained.at("templates"));
    generation.add_stop_tokens(trained.at("end_tokens").get<std::vector<int64_t>>());
  }
  recipe.set_templates(templates);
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

std::vector<std::string> remarks_on_the_whole(const Config& config, const PreparedData& data) {
  if (!data.train) return {};
  std::vector<std::string> remarks;
  const auto add = [&](const char* key, const std::optional<std::string>& remark) {
    if (remark) remarks.push_back(fmt::format("{}: {}", key, *remark));
  };
  const TokenStore train(*data.train);
  add("data.train", balance_remark(*data.train, repeats_per_epoch(config, train), config.objective));
  add("data.train", oversize_remark(config, train));
  // A record that one source holds out may be in another.
  if (data.eval && (!config.data.eval.fraction || train.sources().size() > 1))
    add("data.eval", overlap_remark(*data.train, *data.eval));
  return remarks;
}

PreparedData prepare_data(const Config& config, const ModelFolders& folders, const ModelFacts& facts,
                          const DataRequest& request) {
  PreparedData data = find_or_build_data(config, folders, facts, request);
  const auto report = [](const char* key, const std::optional<StoreRef>& store, bool with_remarks) {
    for (const SourceStore& source : store.value_or(StoreRef()).sources) {
      const std::string label = source_label(key, source.name);
      const StoreSummary summary(source);
      info("{}: {}", label, summary.totals(source));
      if (const auto classes = summary.classes(source)) info("{}: {}", label, *classes);
      if (!with_remarks) continue;
      for (const std::string& remark : summary.remarks()) warn("{}: {}", label, remark);
    }
  };
  report("data.train", data.train, true);
  // A held-out fraction comes from the same records as data.train.
  report("data.eval", data.eval, !data.train || !config.data.eval.fraction);
  for (const std::string& remark : remarks_on_the_whole(config, data)) warn("{}", remark);
  return data;
}

}  // namespace upcast
