#include <fmt/ranges.h>

#include "src/report/markup.h"
#include "src/report/sections.h"
#include "src/report/verdict.h"

namespace upcast {
namespace {

std::string resumes_text(const std::set<int64_t>& steps) {
  constexpr size_t kMostListed = 6;
  if (steps.size() > kMostListed) return fmt::format("resumed {} times", steps.size());
  return fmt::format("resumed at step{} {}", steps.size() == 1 ? "" : "s", fmt::join(steps, ", "));
}

// A run that failed has no summary to name its best step.
std::optional<ChartPoint> best_of(const ReportedRun& run) {
  std::optional<ChartPoint> best;
  for (const ChartPoint& point : run.curve("eval_loss")) {
    const bool is_lowest = point.step > 0 && (!best || point.value < best->value);
    if (run.summary.empty() ? is_lowest : run.figure("best_step") == point.step) best = point;
  }
  return best;
}

}  // namespace

std::string loss_section(const ReportedRun& run) {
  Chart chart{.allow_logarithmic = true, .cuts_spikes = true};
  std::string legend;
  const auto explain = [&](const char* classes, const std::string& text) {
    legend += fmt::format(R"(<span class="{}"><span class="key"></span>{}</span>)", classes, escaped(text));
  };
  for (const auto& [field, name] : {std::pair{"loss", "training"}, {"eval_loss", "evaluation"}}) {
    const std::span<const ChartPoint> points = run.curve(field);
    if (points.empty()) continue;
    chart.lines.push_back({.points = {points.begin(), points.end()},
                           .name = name,
                           .classes = name,
                           .is_exact = std::string_view(field) == "eval_loss"});
    explain(name, name);
  }
  if (chart.lines.empty()) return "";

  const std::optional<double> start =
      run.summary.empty() ? value_at(run.curve("eval_loss"), 0) : run.figure("start_eval_loss");
  if (start) {
    chart.marks.push_back({std::nullopt, start, run.baseline(), "start"});
    explain("start", run.baseline());
  }
  if (const std::optional<ChartPoint> best = best_of(run); best && (!start || best->value < *start)) {
    const std::string text = fmt::format("best: step {:.0f}", best->step);
    chart.marks.push_back({best->step, best->value, text, "best-step"});
    explain("best-step", text);
  }
  for (const int64_t step : run.journal.resumes)
    chart.marks.push_back({static_cast<double>(step), std::nullopt, resumes_text({step}), "resume"});
  if (!run.journal.resumes.empty()) explain("resume", resumes_text(run.journal.resumes));

  const auto [html, cut_off] = draw(chart, "Training and evaluation loss");
  const std::string notes =
      fmt::format("{}{}",
                  run.curve("loss").size() > kMostChartPoints
                      ? "The training line is the mean of neighbouring steps, and its band their range. "
                      : "",
                  cut_off > 0 ? "Spikes go off the scale." : "");
  return fmt::format("<h2>Loss</h2>\n<figure class=\"loss\"><p class=\"legend\">{}</p>{}</figure>\n{}",
                     legend, html, notes.empty() ? "" : "<p class=\"note\">" + notes + "</p>\n");
}

}  // namespace upcast
