#include "src/run/comparable.h"

#include <algorithm>

#include "src/config/sources.h"
#include "src/objective/objectives.h"

namespace upcast {
namespace {

const char* data_key(Measure measure) {
  return measure == Measure::training_loss ? "data.train" : "data.eval";
}

// Nothing unless both runs have that fingerprint.
std::optional<bool> same_fingerprint(const Standing& first, const Standing& second, const std::string& key) {
  if (!first.fingerprints.contains(key) || !second.fingerprints.contains(key)) return std::nullopt;
  return first.fingerprints.at(key) == second.fingerprints.at(key);
}

// The settings that decide which tokens the data becomes.
Json data_settings(const Standing& run, Measure measure) {
  const bool is_split = run.scored_with.data.eval.fraction.has_value();
  Json settings = Json::object();
  for (const auto& [key, value] : run.scored_settings.items()) {
    const bool is_source = key == "data.train" || key == "data.eval";
    const bool of_tokenizer = key.starts_with("model.") && key.find("token") != std::string::npos;
    if (is_source ? is_split || key == data_key(measure) : of_tokenizer || key.starts_with("data."))
      settings[key] = value;
  }
  settings.erase("data.shuffle");
  return settings;
}

bool same_data(const Standing& first, const Standing& second, Measure measure) {
  if (measure == Measure::training_loss &&
      shares_of(first.scored_with.data.train) != shares_of(second.scored_with.data.train))
    return false;
  if (const auto same = same_fingerprint(first, second, data_key(measure))) return *same;
  // The first release recorded no fingerprint of held-out data, but one of what was left to train on.
  if (first.scored_with.data.eval.fraction && same_fingerprint(first, second, "data.train") == false)
    return false;
  return data_settings(first, measure) == data_settings(second, measure);
}

bool same_base(const Standing& first, const Standing& second) {
  const ModelConfig& one = first.scored_with.model;
  const ModelConfig& other = second.scored_with.model;
  return same_fingerprint(first, second, "model.path")
             .value_or(one.path == other.path && one.revision == other.revision) &&
         same_fingerprint(first, second, "model.weights").value_or(true);
}

// Whether an example's loss depends on the others in its batch. docs/objectives.md has the terms.
bool depends_on_batch(const ObjectiveConfig& objective) {
  using enum LossType;
  if (objective.type == ObjectiveType::orpo || objective.cpo_alpha > 0) return true;
  return has_reference(objective) && std::ranges::any_of(objective.loss_type, [](LossType type) {
           return type == aot || type == aot_unpaired || type == sft || type == kto;
         });
}

}  // namespace

std::optional<std::string> obstacle(const Standing& first, const Standing& second, Measure measure) {
  const Config& one = first.scored_with;
  const Config& other = second.scored_with;
  if (one.objective.type != other.objective.type) return "objective.type";
  if (!same_base(first, second)) return "base model";
  if (one.model.storage != other.model.storage) return "model.storage";
  if (!same_data(first, second, measure))
    return measure == Measure::training_loss ? "training data" : "evaluation data";
  if (has_reference(one.objective) && !same_fingerprint(first, second, "adapter.init_from")
                                           .value_or(one.adapter.init_from == other.adapter.init_from))
    return "reference model";
  if (measure == Measure::accuracy) return std::nullopt;

  for (const auto& [key, value] : first.scored_settings.items()) {
    const bool defines_loss = key.starts_with("objective.")
                                  ? key != "objective.disable_dropout" && key != "objective.labels"
                                  : key.starts_with("train.global_batch_") && depends_on_batch(one.objective);
    if (defines_loss && value != second.scored_settings.at(key)) return key;
  }
  return std::nullopt;
}

bool records_data(const Standing& run, Measure measure) {
  return run.fingerprints.contains(data_key(measure));
}

}  // namespace upcast
