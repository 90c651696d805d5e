#include "src/train/progress.h"

namespace upcast {

std::optional<double> Progress::eval_loss() const {
  if (!latest_evaluation || latest_evaluation->step != step) return std::nullopt;
  return latest_evaluation->loss;
}

void Progress::record_evaluation(double value) {
  latest_evaluation = {step, value};
  const bool improved = !best_evaluation || value < best_evaluation->loss;
  if (improved) best_evaluation = latest_evaluation;
  evaluations_since_best = improved ? 0 : evaluations_since_best + 1;
}

Json Progress::json() const {
  Json json = {{"step", step},
               {"tokens", tokens},
               {"overflow_retries", overflow_retries},
               {"evaluations_since_best", evaluations_since_best}};
  if (loss) json["loss"] = *loss;
  if (scaler) json["scaler"] = {{"scale", scaler->scale}, {"clean_steps", scaler->clean_steps}};
  const auto add = [&](const char* key, const std::optional<Score>& score) {
    if (score) json[key] = {{"step", score->step}, {"loss", score->loss}};
  };
  add("latest_evaluation", latest_evaluation);
  add("best_evaluation", best_evaluation);
  return json;
}

Progress Progress::from_json(const Json& json) {
  const auto score = [&](const char* key) -> std::optional<Score> {
    if (!json.contains(key)) return std::nullopt;
    return Score{json[key].at("step"), json[key].at("loss")};
  };
  Progress progress{.step = json.at("step"),
                    .tokens = json.at("tokens"),
                    .overflow_retries = json.at("overflow_retries"),
                    .latest_evaluation = score("latest_evaluation"),
                    .best_evaluation = score("best_evaluation"),
                    .evaluations_since_best = json.at("evaluations_since_best")};
  if (json.contains("loss")) progress.loss = json["loss"].get<double>();
  if (json.contains("scaler"))
    progress.scaler = {json["scaler"].at("scale"), json["scaler"].at("clean_steps")};
  return progress;
}

}  // namespace upcast
