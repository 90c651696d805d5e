#include "src/run/standing.h"

#include <algorithm>
#include <ranges>

#include "src/checkpoint/lease.h"
#include "src/checkpoint/manifest.h"
#include "src/config/schema.h"
#include "src/config/settings.h"
#include "src/objective/objectives.h"
#include "src/report/comparison.h"
#include "src/report/metrics_file.h"
#include "src/run/migrate.h"
#include "src/run/run_folder.h"
#include "src/support/error.h"
#include "src/support/log.h"

namespace upcast {
namespace {

RunState state_of(const Json& summary, bool is_leased) {
  if (summary.is_null()) return is_leased ? RunState::running_or_killed : RunState::failed;
  if (summary.value("diverged", Json()) == true) return RunState::diverged;
  return summary.value("finished", Json()) == true ? RunState::finished : RunState::stopped;
}

struct Saved {
  Json settings;
  Fingerprints fingerprints;
  Progress progress;
};

Saved read_saved(const fs::path& checkpoint) {
  const CheckpointState state = read_state(checkpoint);
  Json progress = state.trainer;
  RunRecord record = state.format_version == 1
                         ? migrate_checkpoint(state, checkpoint, progress)
                         : RunRecord{.settings = state.settings,
                                     .fingerprints = state.fingerprints,
                                     .base = BaseIdentity::from_json(state.resolved.at("base"))};
  record.fingerprints["model.path"] = record.base.sampled;
  if (!record.base.weights.empty()) record.fingerprints["model.weights"] = record.base.weights;
  return {record.settings, record.fingerprints, Progress::from_json(progress)};
}

std::optional<Saved> newest_saved(const fs::path& folder) {
  const std::vector<ListedCheckpoint> listed = list_checkpoints(folder);
  for (const ListedCheckpoint& checkpoint : std::views::reverse(listed)) {
    try {
      return read_saved(checkpoint.folder);
    } catch (const InputError& error) {
      // If it is gone, the job that trains has just pruned it.
      if (fs::exists(checkpoint.folder)) warn("a checkpoint is passed over: {}", error.what());
    }
  }
  return std::nullopt;
}

Config config_of(const Json& settings, const fs::path& folder) {
  Assignments assignments;
  for (const auto& [key, value] : settings.items())
    assignments[key] = {yaml_from_json(value), folder.string(), "/"};
  Config config;
  raise_problems(assign(config, assignments));
  return config;
}

// Adds the evaluations that were logged after the step of `progress`.
void catch_up(Progress& progress, Series& series) {
  for (const ChartPoint& point : series["eval_loss"]) {
    Progress::Score score{static_cast<int64_t>(point.step), point.value};
    if (score.step <= progress.step) continue;
    for (const char* name : {kAccuracy, kPreferenceAccuracy}) {
      const std::vector<ChartPoint>& values = series[std::string("eval_") + name];
      const auto found = std::ranges::lower_bound(values, point.step, {}, &ChartPoint::step);
      if (found != values.end() && found->step == point.step) score.metrics.emplace_back(name, found->value);
    }
    progress.record_evaluation(score);
  }
}

// Whether the latest launch evaluates as the checkpoint's did, as far as the settings show.
bool scores_alike(const Config& launched, const Config& saved) {
  const Json now = result_settings(launched);
  const Json before = result_settings(saved);
  return now.at("data.eval") == before.at("data.eval") && launched.model.path == saved.model.path &&
         std::ranges::all_of(changed_settings(before, now), [](const Change& change) {
           return change.is_length() || change.key.starts_with("optimizer.") ||
                  change.key.starts_with("precision.");
         });
}

void note_training_loss(Standing& run, const std::vector<ChartPoint>& losses) {
  if (losses.empty()) return;
  constexpr size_t kFewestSteps = 5;
  const size_t count = std::min(losses.size(), std::max(kFewestSteps, losses.size() / 10));
  double sum = 0;
  for (const ChartPoint& point : std::span(losses).last(count)) sum += point.value;
  run.training_loss = sum / static_cast<double>(count);
  // A batch without a supervised token has the loss 0.
  const auto first = std::ranges::find_if(losses, [](const ChartPoint& point) { return point.value != 0; });
  run.has_blown_up = first != losses.end() && is_far_above(*run.training_loss, first->value);
  run.steps = std::max(run.steps, static_cast<int64_t>(losses.back().step));
}

Series curves_of(Series& series) {
  if (!is_loss_scaled(series["loss_scale"])) series["loss_scale"].clear();
  Series curves;
  for (const Curve& curve : known_curves())
    curves[curve.field] = thinned(series[curve.field], kMostComparedPoints);
  return curves;
}

}  // namespace

std::optional<double> Standing::accuracy() const {
  if (!result) return std::nullopt;
  return find_metric(result->metrics, scored_with.objective.scores() ? kAccuracy : kPreferenceAccuracy);
}

bool holds_run(const fs::path& folder) {
  return has_run_config(folder) || !list_checkpoints(folder).empty();
}

Standing read_standing(const fs::path& folder, std::string label) {
  Standing run{.label = std::move(label), .folder = folder};
  if (!holds_run(folder)) return run;
  // The lease is looked for on both sides of the summary, in case a job ends or starts just now.
  const bool was_leased = has_lease(folder);
  const RunFolder found = look_at_run_folder(folder);
  run.state = state_of(found.summary, was_leased || has_lease(folder));
  run.config_is_as_written = found.config_is_as_written;
  if (!found.settings.is_null()) run.config = load_config(folder.string(), {});
  run.scored_with = run.config;

  Progress progress;
  if (std::optional<Saved> saved = newest_saved(folder)) {
    run.scored_with = config_of(saved->settings, folder);
    if (found.settings.is_null()) run.config = run.scored_with;
    run.fingerprints = std::move(saved->fingerprints);
    progress = std::move(saved->progress);
  }
  run.scored_settings = result_settings(run.scored_with);
  run.steps = progress.step;
  run.total_steps = progress.examples > 0 ? progress.total_steps(run.config) : run.config.train.max_steps;
  if (run.total_steps == 0) run.total_steps.reset();  // batches in tokens that no checkpoint has counted yet
  if (found.summary.contains("total_steps") && found.summary["total_steps"].is_number_integer())
    run.total_steps = found.summary["total_steps"].get<int64_t>();

  Series series = read_series(folder / kMetricsFileName);
  note_training_loss(run, series["loss"]);
  if (progress.diverged && progress.step == run.steps) run.state = RunState::diverged;
  if (scores_alike(run.config, run.scored_with)) catch_up(progress, series);
  run.best = progress.best_evaluation;
  run.result = result_is_best(run.config) ? run.best : progress.latest_evaluation;
  if (run.result && run.result->step == 0) run.result.reset();
  run.series = curves_of(series);
  return run;
}

}  // namespace upcast
