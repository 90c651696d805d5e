#include "src/report/verdict.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "src/support/printable.h"

namespace upcast {
namespace {

using enum Verdict::Tone;

// A loss that moves by less than this share has not really moved.
constexpr double kNoise = 0.01;
// Nor does it matter if the last step gives back less than this share of what the best one gained.
constexpr double kSlightShareOfGain = 0.02;

bool is_clearly_above(double loss, double other) {
  return loss - other > kNoise * std::abs(other);
}

void append(std::string& text, const std::string& sentence) {
  text += (text.empty() || sentence.empty() ? "" : " ") + sentence;
}

std::string train_command(const ReportedRun& run) {
  return "upcast train " + shell_word(run.output.string());
}

// Nothing if the result's step has no evaluation. The first release's summary has only the latest.
std::optional<double> result_loss(const ReportedRun& run) {
  if (run.result_step() == 0) return std::nullopt;
  if (run.summary.contains("result_step")) return run.figure("result_eval_loss");
  return value_at(run.curve("eval_loss"), run.steps());
}

std::string evaluation_sentence(const ReportedRun& run) {
  const std::optional<double> result = result_loss(run);
  const std::optional<double> loss = result ? result : run.figure("eval_loss");
  if (!loss) return "";
  std::string text = result
                         ? fmt::format("The result is step {}, with the evaluation loss ", run.result_step())
                         : "The latest evaluation loss is ";
  text += loss_number(*loss);
  if (const std::optional<double> start = run.figure("start_eval_loss")) {
    text += fmt::format(", {} than the {} at the start",
                        *loss < *start   ? "better"
                        : *loss > *start ? "worse"
                                         : "no better",
                        loss_number(*start));
  }
  return text + ".";
}

std::string training_sentence(const ReportedRun& run) {
  if (run.curve("loss").size() < 2) return "";
  const auto [first, last] = ends_of(run.curve("loss"));
  return fmt::format("The training loss {} from {} to {}.", last < first ? "fell" : "went",
                     loss_number(first), loss_number(last));
}

Verdict without_evaluation(const ReportedRun& run) {
  const std::span<const ChartPoint> losses = run.curve("loss");
  const bool has_risen = losses.size() > 1 && is_clearly_above(ends_of(losses).second, ends_of(losses).first);
  return {
      .tone = has_risen ? caution : unknown,
      .headline = fmt::format("Cannot tell whether it worked: there is no evaluation data{}",
                              has_risen ? ", and the training loss rose" : ""),
      .explanation = training_sentence(run),
      .advice = fmt::format("To compare a run with {}, give it data.eval: a file, or a share to hold out, "
                            "such as 0.05.",
                            run.baseline())};
}

Verdict against_start(const ReportedRun& run, double result) {
  const std::optional<double> start = run.figure("start_eval_loss");
  const std::string baseline = run.baseline();
  if (!start) {
    return {unknown,
            fmt::format("Cannot tell whether it worked: {} was not evaluated on this data", baseline)};
  }
  if (result == *start) return {bad, fmt::format("No better than {}", baseline)};
  const std::string change = change_text(*start, result);
  if (result > *start)
    return {bad, fmt::format("Worse than {}: the evaluation loss rose by {}", baseline, change)};
  const bool is_clear = is_clearly_above(*start, result);
  return {is_clear ? good : caution, fmt::format("{} than {}: the evaluation loss fell by {}",
                                                 is_clear ? "Better" : "Hardly better", baseline, change)};
}

// Whether the training loss went on falling after `step`.
bool kept_fitting(const ReportedRun& run, double step) {
  const std::span<const ChartPoint> losses = run.curve("loss");
  const std::span<const ChartPoint> since(std::ranges::lower_bound(losses, step, {}, &ChartPoint::step),
                                          losses.end());
  return since.size() > 1 && ends_of(since).second < ends_of(since).first;
}

void weigh_best_step(const ReportedRun& run, double result, Verdict& verdict) {
  const std::optional<double> step = run.figure("best_step");
  const std::optional<double> best = run.figure("best_eval_loss");
  const std::optional<double> start = run.figure("start_eval_loss");
  if (!step || !best) return;
  if (start && *best >= *start) {
    verdict.advice =
        "No evaluated step was better. Check that data.eval is like data.train, and try another "
        "optimizer.learning_rate.";
    if (*best < result) {
      append(verdict.advice,
             fmt::format("Step {:.0f} comes nearest, with {}, and checkpoint.result=best would take it.",
                         *step, loss_number(*best)));
    }
    return;
  }
  if (static_cast<int64_t>(*step) == run.result_step()) {
    append(verdict.explanation, run.result_step() < run.steps()
                                    ? "It is the best step: later ones are not used."
                                    : "It is the best step.");
    return;
  }
  append(verdict.explanation, fmt::format("The best step is {:.0f}, with {}.", *step, loss_number(*best)));
  verdict.advice = fmt::format("To make step {:.0f} the result:", *step);
  verdict.command = train_command(run) + " checkpoint.result=best";
  const bool is_worse = start && result > *start;
  const bool matters =
      is_clearly_above(result, *best) && (!start || result - *best > kSlightShareOfGain * (*start - *best));
  if (!matters && !is_worse) return;
  verdict.tone = is_worse ? bad : caution;
  verdict.headline = fmt::format("{}{}: step {:.0f} is better than the last",
                                 kept_fitting(run, *step) ? "Overfitted" : "Past its best",
                                 is_worse ? ", and worse than " + run.baseline() : "", *step);
}

// A gain on the whole can hide a loss on one set.
void weigh_sets(const ReportedRun& run, Verdict& verdict) {
  constexpr size_t kMostNamed = 3;
  if (verdict.tone == bad || !run.figure("start_eval_loss")) return;
  std::vector<std::string> worse;
  for (const ReportedSource& source : run.sources()) {
    const std::optional<double> start = value_at(source.eval_loss, 0);
    const std::optional<double> result = value_at(source.eval_loss, run.result_step());
    if (start && result && is_clearly_above(*result, *start))
      worse.push_back(fmt::format("{} (by {})", source.name, change_text(*start, *result)));
  }
  if (worse.empty()) return;
  if (verdict.tone == good) {
    verdict.tone = caution;
    verdict.headline += fmt::format(", but rose on {} of the sets", worse.size());
  }
  const size_t named = std::min(worse.size(), kMostNamed);
  append(verdict.explanation,
         fmt::format("The loss rose on {}{}.", fmt::join(std::span(worse).first(named), ", "),
                     named < worse.size() ? fmt::format(" and {} more", worse.size() - named) : ""));
}

Verdict of_finished(const ReportedRun& run) {
  const std::optional<double> result = result_loss(run);
  if (!result) return without_evaluation(run);
  Verdict verdict = against_start(run, *result);
  verdict.explanation = evaluation_sentence(run);
  weigh_best_step(run, *result, verdict);
  weigh_sets(run, verdict);
  return verdict;
}

Verdict of_stopped(const ReportedRun& run, bool has_trained) {
  const std::optional<double> start = run.figure("start_eval_loss");
  const std::optional<double> loss = result_loss(run) ? result_loss(run) : run.figure("eval_loss");
  const bool is_worse = start && loss && *loss > *start;
  const std::string where =
      has_trained ? "after training, before it had written its outputs"
                  : fmt::format("at step {} of {:.0f}", run.steps(), run.figure("total_steps").value_or(0));
  return {.tone = is_worse ? bad : unknown,
          .headline =
              fmt::format("Stopped {}{}", where, is_worse ? ", and so far worse than " + run.baseline() : ""),
          .explanation = loss ? evaluation_sentence(run) : training_sentence(run),
          .advice = "To go on from there:",
          .command = train_command(run)};
}

}  // namespace

Verdict judge(const ReportedRun& run, bool is_merged) {
  const std::string& error = run.journal.failure;
  const bool has_trained = run.says("stopped_early") || (run.figure("total_steps") == run.steps());
  if (run.says("diverged")) {
    return {bad, "Diverged: the loss ended far above its start", error.empty() ? training_sentence(run) : "",
            error};
  }
  if (run.says("finished") || (has_trained && is_merged)) return of_finished(run);
  if (!error.empty()) {
    const std::string when = has_trained       ? "after training, while it wrote its outputs"
                             : run.steps() > 0 ? fmt::format("after step {}", run.steps())
                                               : "before its first update";
    return {bad, "Failed " + when, evaluation_sentence(run), error};
  }
  if (!run.summary.empty()) return of_stopped(run, has_trained);
  return {
      .headline = fmt::format("Not finished: it had reached step {} when this page was written", run.steps()),
      .explanation = "It is still training, or it was killed.",
      .advice = "If it is no longer running, this resumes it:",
      .command = train_command(run)};
}

std::string loss_number(double loss) {
  const double size = std::abs(loss);
  return size >= 1e4 || (size > 0 && size < 1e-4) ? fmt::format("{:.2g}", loss) : fmt::format("{:.4f}", loss);
}

std::string change_text(double before, double after) {
  if (before <= 0) return loss_number(std::abs(after - before));
  const double percent = 100 * std::abs(after - before) / before;
  if (percent < 0.1) return "under 0.1%";
  if (percent > 99.9 && percent < 100) return "over 99.9%";
  if (percent >= 1e4) return fmt::format("a factor of {:.3g}", after / before);
  return fmt::format("{:.{}f}%", percent, percent < 10 || (percent > 99 && percent < 100) ? 1 : 0);
}

}  // namespace upcast
