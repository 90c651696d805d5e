#include "src/train/progress.h"

#include <algorithm>

namespace upcast {
namespace {

Json cursor_json(const Cursor& cursor) {
  return {{"epoch", cursor.epoch},
          {"offset", cursor.offset},
          {"shuffle", cursor.order.shuffle},
          {"seed", cursor.order.seed}};
}

Cursor cursor_from(const Json& json) {
  return {json.at("epoch"), json.at("offset"), {json.at("shuffle"), json.at("seed")}};
}

Json position_json(const Position& position) {
  Json json = {{"step", position.step}};
  json.update(cursor_json(position.data));
  for (const Cursor& source : position.sources) json["sources"].push_back(cursor_json(source));
  return json;
}

Position position_from(const Json& json) {
  Position position{json.at("step"), cursor_from(json)};
  for (const Json& source : json.value("sources", Json::array()))
    position.sources.push_back(cursor_from(source));
  return position;
}

}  // namespace

void Progress::take_data(const Config& config, const TokenStore& train) {
  check_batch_tokens(config, train);
  examples = train.size();
  sources.clear();
  for (size_t source = 0; source < train.sources().size(); ++source)
    sources.push_back({train.size_of(source), train.sources()[source].fingerprint});
  const bool counts = config.train.global_batch_tokens && !config.train.max_steps;
  last_step_in_tokens = counts ? batches(config, train.token_counts()).last_step(config.train.epochs) : 0;
}

BatchPlan Progress::batches(const Config& config, std::span<const int32_t> token_counts) const {
  std::vector<int64_t> sizes(sources.size());
  std::ranges::transform(sources, sizes.begin(), &Source::examples);
  return {{examples, example_order(config), plan_start, mixture_of(config, sizes)},
          batch_size(config),
          token_counts};
}

int64_t Progress::total_steps(const Config& config) const {
  if (config.train.max_steps) return *config.train.max_steps;
  return config.train.global_batch_tokens ? last_step_in_tokens
                                          : batches(config).last_step(config.train.epochs);
}

std::optional<double> Progress::eval_loss() const {
  if (!latest_evaluation || latest_evaluation->step != step) return std::nullopt;
  return latest_evaluation->loss;
}

void Progress::record_evaluation(const Score& score) {
  latest_evaluation = score;
  if (score.step == 0) {
    first_evaluation = score;
    return;
  }
  const bool improved = !best_evaluation || score.loss < best_evaluation->loss;
  if (improved) best_evaluation = score;
  evaluations_since_best = improved ? 0 : evaluations_since_best + 1;
}

bool Progress::stopped_early(const Config& config) const {
  return config.train.early_stopping && evaluations_since_best >= *config.train.early_stopping;
}

std::optional<Ending> Progress::ending(const Config& config) const {
  if (stopped_early(config)) return Ending::finished;
  if (step >= total_steps(config)) {
    const bool evaluation_owed = config.evaluates() && !eval_loss();
    return evaluation_owed ? std::nullopt : std::optional(Ending::finished);
  }
  if (config.train.stop_after_steps && step >= *config.train.stop_after_steps) return Ending::paused;
  return std::nullopt;
}

bool Progress::has_sound_step(int64_t candidate) const {
  return candidate != step && best_evaluation && best_evaluation->step == candidate &&
         !(first_evaluation && is_far_above(best_evaluation->loss, first_evaluation->loss));
}

int64_t Progress::result_step(const Config& config) const {
  return result_is_best(config) && best_evaluation ? best_evaluation->step : step;
}

Json Progress::json() const {
  Json json = {{"step", step},
               {"tokens", tokens},
               {"overflow_retries", overflow_retries},
               {"adapter", adapter},
               {"examples", examples},
               {"plan_start", position_json(plan_start)},
               {"position", position_json(position)},
               {"diverged", diverged},
               {"scored_on", scored_on},
               {"evaluations_since_best", evaluations_since_best}};
  for (const Source& source : sources)
    json["sources"].push_back({{"examples", source.examples}, {"fingerprint", source.fingerprint}});
  if (last_step_in_tokens > 0) json["last_step_in_tokens"] = last_step_in_tokens;
  if (loss) json["loss"] = *loss;
  if (scaler) json["scaler"] = {{"scale", scaler->scale}, {"clean_steps", scaler->clean_steps}};
  if (ramp) json["ramp"] = {{"after_step", ramp->after_step}, {"steps", ramp->steps}, {"from", ramp->from}};
  if (first_update)
    json["first_update"] = {{"loss", first_update->loss}, {"examples", first_update->examples}};
  const auto add = [&](const char* key, const std::optional<Score>& score) {
    if (!score) return;
    json[key] = {{"step", score->step}, {"loss", score->loss}, {"metrics", Json::object()}};
    for (const auto& [name, value] : score->metrics) json[key]["metrics"][name] = value;
  };
  add("first_evaluation", first_evaluation);
  add("latest_evaluation", latest_evaluation);
  add("best_evaluation", best_evaluation);
  return json;
}

Progress Progress::from_json(const Json& json) {
  const auto number = [](const Json& object, const char* key) {
    return object.contains(key) ? std::optional(object[key].get<double>()) : std::nullopt;
  };
  const auto score = [&](const char* key) -> std::optional<Score> {
    if (!json.contains(key)) return std::nullopt;
    Score found{json[key].at("step"), json[key].at("loss")};
    const Json metrics = json[key].value("metrics", Json::object());
    for (const auto& metric : metrics.items()) found.metrics.emplace_back(metric.key(), metric.value());
    return found;
  };
  Progress progress{.step = json.at("step"),
                    .tokens = json.at("tokens"),
                    .overflow_retries = json.at("overflow_retries"),
                    .loss = number(json, "loss"),
                    .adapter = json.at("adapter"),
                    .examples = json.at("examples"),
                    .plan_start = position_from(json.at("plan_start")),
                    .last_step_in_tokens = json.value("last_step_in_tokens", int64_t{0}),
                    .diverged = json.at("diverged"),
                    .scored_on = json.at("scored_on"),
                    .first_evaluation = score("first_evaluation"),
                    .latest_evaluation = score("latest_evaluation"),
                    .best_evaluation = score("best_evaluation"),
                    .evaluations_since_best = json.at("evaluations_since_best")};
  for (const Json& source : json.value("sources", Json::array()))
    progress.sources.push_back({source.at("examples"), source.at("fingerprint")});
  if (json.contains("position")) progress.position = position_from(json["position"]);
  if (json.contains("scaler"))
    progress.scaler = {json["scaler"].at("scale"), json["scaler"].at("clean_steps")};
  if (json.contains("ramp"))
    progress.ramp = {json["ramp"].at("after_step"), json["ramp"].at("steps"), json["ramp"].at("from")};
  if (json.contains("first_update"))
    progress.first_update = {json["first_update"].at("loss"),
                             json["first_update"].at("examples").get<ExampleIndices>()};
  return progress;
}

bool result_is_best(const Config& config) {
  const RunResult result = config.checkpoint.result;
  return result == RunResult::best || (result == RunResult::automatic && config.train.early_stopping);
}

bool is_far_above(double loss, double start) {
  constexpr double kLeastRise = 0.1;
  return loss > 2 * start && loss > start + kLeastRise;
}

}  // namespace upcast
