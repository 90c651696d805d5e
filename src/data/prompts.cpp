#include "src/data/prompts.h"

#include <algorithm>

#include "src/data/store_entry.h"

namespace upcast {
namespace {

std::optional<std::string> optional_text(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<std::string>());
}

// Prompts are never cut, so the only limit is the model's.
Json prompt_settings(Config config, const ModelFacts& facts, const std::string& date) {
  config.objective = {};
  config.data.train_on = TrainOn::completion;
  config.data.max_length.reset();
  config.data.max_target_length.reset();
  return describe_settings(config, facts, date);
}

}  // namespace

struct Prompts::State {
  Config config;
  ModelFacts facts;
  std::string date;
  std::optional<StoreRef> eval;
  TokenizerFiles tokenizer;
  Json opening;  // the request that the others build on
  Python python{std::nullopt};

  Json ask(const char* task, const Json& details, Python::OnStop on_stop = Python::OnStop::kThrow) {
    Json request = opening;
    request.update(details);
    request["task"] = task;
    return python.run(request, on_stop);
  }

  Json request_for(const std::string& key, const DataSource& source,
                   const std::vector<std::string>& files) const {
    return {{"key", key}, {"files", files}, {"reading", source_settings(opening.at("settings"), source)}};
  }

  std::vector<Json> listed_records(const std::string& key, std::span<const DataSource> sources) {
    std::vector<Json> requests;
    for (const FoundSource& found : find_sources(python, key, sources))
      requests.push_back(request_for(found.label(), found.source, found.paths()));
    return requests;
  }

  // Which records are held out is known from building their store.
  std::vector<Json> held_out_records() {
    require_key(config, "data.train");
    std::vector<SourceStore> stores = eval.value_or(StoreRef()).sources;
    if (!eval) {
      StoreMaker maker(python, config, facts, tokenizer, date);
      for (const FoundSource& found : find_sources(python, "data.train", config.data.train))
        stores.push_back(
            {maker.find_or_build(found, config.data.eval.fraction) / "held_out.h5", found.paths()});
    }
    std::vector<Json> requests;
    for (size_t source = 0; source < stores.size(); ++source) {
      requests.push_back(request_for("data.eval", config.data.train.at(source), stores[source].files));
      requests.back()["entry"] = stores[source].path.parent_path();
    }
    return requests;
  }

  // A request for each source.
  std::vector<Json> records() {
    if (!config.generate.prompts.empty())
      return listed_records("generate.prompts", std::array{DataSource{config.generate.prompts}});
    if (config.data.eval.fraction) return held_out_records();
    if (config.data.eval.sources.empty())
      throw InputError("There are no prompts. Set generate.prompts to a file of records, or set data.eval.");
    return listed_records("data.eval", config.data.eval.sources);
  }
};

Prompts::Prompts(const Config& config, const ModelFacts& facts, const PreparedData& data)
    : state_(new State{config, facts, data.date, data.eval}) {
  TokenizerFiles& tokenizer = state_->tokenizer;
  Json source;
  if (!data.tokenizer.files.empty()) {
    tokenizer = {data.tokenizer.files, Json::parse(data.tokenizer.class_hints), config.model.path};
    source = tokenizer.describe_written(cached_folder_of(tokenizer.files, config.cache_dir));
  }
  state_->opening = {{"task", "open_prompts"},
                     {"tokenizer", source},
                     {"settings", prompt_settings(config, facts, data.date)},
                     {"rows", std::max(facts.embedding_rows, data.tokenizer.size)}};
  state_->python.begin(state_->opening);
}

Prompts::~Prompts() = default;

bool Prompts::has_tokenizer() const {
  return !state_->tokenizer.files.empty();
}

std::vector<Prompt> Prompts::read(std::optional<int64_t> most) {
  std::vector<std::pair<size_t, Json>> records;  // each with its place in its source
  for (Json& request : state_->records()) {
    request["most"] = most ? Json(*most) : Json();
    for (size_t place = 0; Json& found : state_->ask("read_prompts", request))
      records.emplace_back(place++, std::move(found));
  }
  if (most) {
    std::ranges::stable_sort(records, {}, &std::pair<size_t, Json>::first);
    records.resize(std::min(std::ssize(records), *most));
  }
  std::vector<Prompt> prompts;
  prompts.reserve(records.size());
  for (const auto& [place, found] : records) {
    prompts.push_back({.ids = found.at("ids").get<std::vector<int32_t>>(),
                       .text = optional_text(found.at("text")),
                       .expected_ids = found.at("expected_ids").get<std::vector<int32_t>>(),
                       .expected = optional_text(found.at("expected")),
                       .origin = found.at("origin")});
  }
  return prompts;
}

bool Prompts::takes_dialogues() {
  return state_->ask("takes_dialogues", Json::object()).get<bool>();
}

std::vector<int32_t> Prompts::encode(std::span<const ChatMessage> messages) {
  Json turns = Json::array();
  for (const auto& [role, content] : messages) {
    // As bytes, since a terminal may send any.
    turns.push_back({role, std::vector<uint8_t>(content.begin(), content.end())});
  }
  return state_->ask("encode_chat", {{"messages", turns}}).get<std::vector<int32_t>>();
}

std::vector<std::string> Prompts::decode(std::span<const std::vector<int32_t>> answers) {
  Json request = {{"answers", Json::array()}};
  for (const std::vector<int32_t>& ids : answers) request["answers"].push_back(ids);
  return state_->ask("decode", request, Python::OnStop::kFinish).get<std::vector<std::string>>();
}

std::string Prompts::decode_more(const std::vector<int32_t>& ids, std::string& shown, bool is_finished) {
  constexpr std::string_view kReplacement = "\uFFFD";
  std::string text = decode({&ids, 1}).front();
  while (!is_finished && text.ends_with(kReplacement)) text.resize(text.size() - kReplacement.size());
  if (shown.starts_with(text)) return "";
  // A decoder may rewrite the end of what is shown, as when it drops the space before a full stop.
  auto same = static_cast<size_t>(std::ranges::mismatch(text, shown).in1 - text.begin());
  while (same > 0 && (static_cast<unsigned char>(text[same]) & 0xC0U) == 0x80) --same;
  shown = text;
  return text.substr(same);
}

}  // namespace upcast
