#include "src/run/saved_base_rule.h"

#include <algorithm>

#include "src/base/save_base.h"
#include "src/config/override_word.h"
#include "src/config/settings.h"
#include "src/data/python.h"
#include "src/support/error.h"
#include "src/support/log.h"

namespace upcast {
namespace {

// The chosen step's model.path and the latest command's, which differ once the model has moved.
std::vector<std::string> recorded_paths(const ChosenAdapter& chosen) {
  std::vector<std::string> paths;
  const auto add = [&](const Json& settings) {
    if (settings.contains("model.path") && settings["model.path"].is_string())
      paths.push_back(settings["model.path"]);
  };
  if (chosen.record) add(chosen.record->settings);
  add(look_at_run_folder(chosen.config.output).settings);
  return paths;
}

bool may_change_model(const Config& config) {
  const std::vector<std::string>& allowed = config.checkpoint.allow_changes;
  return change_allowed(allowed, "model.path") || change_allowed(allowed, "model.revision");
}

bool is_in_hub_cache(const ChosenAdapter& chosen) {
  const ModelConfig& model = chosen.config.model;
  const fs::path snapshot = chosen.record->snapshot;
  return Python()
      .run({{"task", "has_weights"},
            {"id", model.path},
            {"revision", snapshot.empty() ? model.revision : snapshot.filename().string()}})
      .get<bool>();
}

// Why the saved copy must be used instead of model.path, for a message. Empty if the original is available
// locally, or if the copy will not do.
std::string reason_for_copy(const ChosenAdapter& chosen, const fs::path& saved) {
  const Config& config = chosen.config;
  const std::string& path = config.model.path;
  const std::vector<std::string> recorded = recorded_paths(chosen);
  if (fs::path(path).is_absolute()) {
    if (recorded.empty()) return "";
    if (std::ranges::count(recorded, path) > 0) return path + " no longer exists";
    throw InputError(
        "model.path: {} does not exist. Correct it, or name the run's own model, "
        "for which {} stands in once it is gone: {}",
        path, saved.string(), override_word("model.path", recorded.front()));
  }

  const bool needs_original = config.merge.base == MergeBase::original;
  if (may_change_model(config) ||
      !saved_base_serves(saved, chosen.base, config.model.storage, needs_original))
    return "";
  // A relative folder such as models/llama reads as a Hub id once it is gone.
  for (const std::string& folder : recorded) {
    if (folder.ends_with("/" + path) && !fs::exists(folder)) return folder + " no longer exists";
  }
  return stays_on_its_commit(chosen) && !is_in_hub_cache(chosen) ? path + " is not in the Hub's cache" : "";
}

}  // namespace

bool stays_on_its_commit(const ChosenAdapter& chosen) {
  const Config& config = chosen.config;
  return chosen.record && chosen.record->settings.value("model.path", Json()) == config.model.path &&
         chosen.record->settings.value("model.revision", Json()) == config.model.revision &&
         !may_change_model(config);
}

bool uses_saved_base(const ChosenAdapter& chosen) {
  const fs::path saved = saved_base_folder(chosen.config.output);
  const fs::path original = chosen.config.model.path;
  if (!has_saved_base(saved) || (original.is_absolute() && fs::exists(original))) return false;
  const std::string reason = reason_for_copy(chosen, saved);
  if (!reason.empty()) info("Using the copy of the base in {}, because {}", saved.string(), reason);
  return !reason.empty();
}

}  // namespace upcast
