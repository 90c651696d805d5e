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

  if (const std::optional<double> start = run.figure("start_eval_loss")) {
    chart.marks.push_back({std::nullopt, start, run.baseline(), "start"});
    explain("start", run.baseline());
  }
  const std::optional<double> best_step = run.figure("best_step");
  if (const auto best =
          best_step ? value_at(run.curve("eval_loss"), static_cast<int64_t>(*best_step)) : std::nullopt) {
    const std::string text = fmt::format("best: step {:.0f}", *best_step);
    chart.marks.push_back({best_step, best, text, "best-step"});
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
