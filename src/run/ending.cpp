#include "src/run/ending.h"

#include <c10/util/Exception.h>

#include "src/merge/report.h"
#include "src/objective/objectives.h"
#include "src/objective/sft.h"
#include "src/report/html_report.h"
#include "src/report/metrics_file.h"
#include "src/report/verdict.h"
#include "src/run/outputs.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/train/stop_request.h"

namespace upcast {
namespace {

// The evaluation of the result's step, if it has one.
std::optional<Progress::Score> score_of_result(const Config& config, const Progress& progress) {
  const int64_t step = progress.result_step(config);
  const std::optional<Progress::Score>& score =
      step == progress.step ? progress.latest_evaluation : progress.best_evaluation;
  return score && score->step == step ? score : std::nullopt;
}

void print_accuracies(const Config& config, const Progress& progress) {
  const std::optional<Progress::Score> result = score_of_result(config, progress);
  if (!result || result->step == 0) return;
  const auto print_share = [&](const char* metric, const char* action, const char* whole) {
    const std::optional<double> now = find_metric(result->metrics, metric);
    if (!now) return;
    const std::optional<double> start =
        progress.first_evaluation ? find_metric(progress.first_evaluation->metrics, metric) : std::nullopt;
    info("The model {} {:.1f}% of the {} in the evaluation data{}", action, 100 * *now, whole,
         start ? fmt::format(", against {:.1f}% at the start", 100 * *start) : "");
  };
  print_share(kEndTokenAccuracy, "predicts the end token at", "ends");
  if (config.objective.type == ObjectiveType::classify) {
    print_share(kAccuracy, "gives the right label to", "examples");
  } else {
    print_share(config.objective.scores() ? kAccuracy : kPreferenceAccuracy,
                "gives the chosen answer the higher reward in", "pairs");
  }
}

}  // namespace

bool summary_is_of(const RunFolder& folder, const Config& config, const Progress& progress) {
  const Json& summary = folder.summary;
  return summary.is_object() && folder.newest_step == progress.step &&
         summary.value("steps", Json()) == progress.step &&
         summary.value("total_steps", Json()) == progress.total_steps(config) &&
         summary.value("stopped_early", Json()) == progress.stopped_early(config);
}

void write_summary(const Config& config, const Outcome& outcome, bool outputs_written) {
  const Progress& progress = outcome.progress;
  const bool diverged = outcome.has_diverged();
  Json summary = {{"finished", outcome.ending == Ending::finished && outputs_written && !diverged},
                  {"diverged", diverged},
                  {"steps", progress.step},
                  {"total_steps", progress.total_steps(config)},
                  {"stopped_early", progress.stopped_early(config)},
                  {"result_step", progress.result_step(config)}};
  if (progress.loss) summary["loss"] = *progress.loss;
  if (progress.first_evaluation) summary["start_eval_loss"] = progress.first_evaluation->loss;
  if (const auto& latest = progress.latest_evaluation; latest && latest->step > 0) {
    summary["eval_loss"] = latest->loss;
    for (const auto& [name, value] : latest->metrics) summary["eval_" + name] = value;
  }
  if (const auto& best = progress.best_evaluation)
    summary.update({{"best_eval_loss", best->loss}, {"best_step", best->step}});
  if (const auto result = score_of_result(config, progress)) summary["result_eval_loss"] = result->loss;
  summary["tokens"] = progress.tokens;
  summary["overflow_retries"] = progress.overflow_retries;
  for (const auto& [key, value] : outcome.figures.items()) {
    if (!summary.contains(key) && key != "result_eval_loss") summary[key] = value;
  }

  const Json old = look_at_run_folder(config.output).summary;
  const bool says_the_same = old.is_object() && old.value("finished", Json()) == summary["finished"] &&
                             old.value("result_step", Json(progress.step)) == summary["result_step"];
  if (!says_the_same) write_own_file(config.output, kSummaryFile, json_text(summary));
}

void write_report(const fs::path& output) {
  if (!fs::exists(output / kMetricsFileName) || !look_at_run_folder(output).has_started ||
      !can_write_in(output))
    return;
  const WriteLease lease(output / kReportFile);
  const std::optional<Origin> result = result_of(output);
  std::vector<ReportedOutput> rows;
  for (const Output& found : outputs_of(output)) {
    const fs::path folder = found.folder.parent_path() == output ? found.folder.filename() : found.folder;
    rows.push_back({folder.string(), describe(found, result),
                    found.kind == OutputKind::merge ? found.folder / kMergeReportFile : "",
                    result && found.origin.same_training(*result)});
  }
  write_own_file(output, kReportFile, html_report(output, rows));
}

void report_early_end(const fs::path& output, const std::exception& error) {
  try {
    const auto* of_torch = dynamic_cast<const c10::Error*>(&error);
    if (dynamic_cast<const StoppedError*>(&error) == nullptr)
      journal_failure(output, of_torch != nullptr ? of_torch->what_without_backtrace() : error.what());
    write_report(output);
  } catch (const std::exception& second) {  // on a full disk, say. The first error is the one to end with
    warn("{} could not be written: {}", kReportFile, second.what());
  }
}

void print_stale_outputs(const fs::path& output) {
  const std::optional<Origin> result = result_of(output);
  for (const Output& found : outputs_of(output)) {
    if (is_stale(found, result)) info("{} holds {}", found.folder.string(), describe(found, result));
  }
}

void print_ending(const Config& config, const Outcome& outcome) {
  const Progress& progress = outcome.progress;
  const int64_t total = progress.total_steps(config);
  if (outcome.ending == Ending::interrupted) {
    info("Stopped at step {} of {} for {}, with a checkpoint. The same command goes on from there",
         progress.step, total, stop_reason(config, true).value_or("a request to another rank"));
    return;
  }

  print_accuracies(config, progress);
  const Verdict verdict = judge(ReportedRun(config.output));
  if (outcome.ending == Ending::paused) {
    if (!verdict.explanation.empty()) info("{}", verdict.explanation);
    info("Stopped at step {} of {} for train.stop_after_steps, with a checkpoint. {} {}", progress.step,
         total, verdict.advice, verdict.command);
    return;
  }
  info("{}. The report is {}",
       progress.stopped_early(config) ? fmt::format("Stopped early at step {}", progress.step)
                                      : fmt::format("Finished {} steps", progress.step),
       (config.output / kReportFile).string());
  info("{}. {}", verdict.headline, verdict.explanation);
  if (!verdict.advice.empty())
    info("{}{}{}", verdict.advice, verdict.command.empty() ? "" : " ", verdict.command);
}

NumericalError diverged_error(const Progress& progress) {
  std::string losses;
  if (progress.first_update)
    losses = fmt::format(": the training loss went from {:.4g} to {:.4g}", progress.first_update->loss,
                         *progress.loss);
  if (progress.first_evaluation && progress.eval_loss())
    losses += fmt::format(", and the evaluation loss from {:.4g} to {:.4g}", progress.first_evaluation->loss,
                          *progress.eval_loss());
  const std::optional<Progress::Score>& best = progress.best_evaluation;
  return NumericalError(
      "the run diverged{}. Its checkpoints are kept, and nothing is written from step {}. Train again in "
      "another output, with a lower optimizer.learning_rate{}",
      losses, progress.step,
      best && progress.has_sound_step(best->step)
          ? fmt::format(", or export or merge its best step, with checkpoint.from={}", best->step)
          : "");
}

}  // namespace upcast
