#include <fmt/format.h>

#include <algorithm>

#include "src/report/markup.h"
#include "src/report/sections.h"
#include "src/report/verdict.h"

namespace upcast {
namespace {

constexpr size_t kMostDrawn = 30;
// A source has few examples in a batch, so its loss is noisier than the batch's, and is smoothed more.
constexpr size_t kMostTrainingPoints = 60;

std::string from_to(std::optional<double> first, std::optional<double> last) {
  if (!last) return "&ndash;";
  if (!first) return loss_number(*last);
  return fmt::format("{} &rarr;&nbsp;{}", loss_number(*first), loss_number(*last));
}

std::string evaluation_cell(const ReportedRun& run, std::span<const ChartPoint> losses) {
  if (losses.empty()) return "&ndash;";
  const std::optional<double> start = run.figure("start_eval_loss") ? value_at(losses, 0) : std::nullopt;
  const double result = value_at(losses, run.result_step()).value_or(losses.back().value);
  return from_to(start, result) + (start && result > *start ? " <mark>worse</mark>" : "");
}

std::string table(const ReportedRun& run, const std::vector<ReportedSource>& sources) {
  double examples = 0;
  for (const ReportedSource& source : sources) examples += source.examples;
  const bool evaluates = std::ranges::any_of(sources, [](const auto& one) { return !one.eval_loss.empty(); });
  std::string html = fmt::format("<table class=\"sources\"><tr><th>source</th>{}{}</tr>\n",
                                 examples > 0 ? "<th>share of examples</th><th>training loss</th>" : "",
                                 evaluates ? "<th>evaluation loss</th>" : "");
  for (size_t index = 0; const ReportedSource& source : sources) {
    html += fmt::format(R"(<tr class="{}"><td><span class="key"></span>{}</td>)", line_classes(index++),
                        escaped(source.name));
    if (examples > 0 && source.loss.empty()) {
      html += "<td>&ndash;</td><td>&ndash;</td>";
    } else if (examples > 0) {
      const auto [first, last] = ends_of(source.loss);
      html +=
          fmt::format("<td>{:.1f}%</td><td>{}</td>", 100 * source.examples / examples, from_to(first, last));
    }
    html += (evaluates ? "<td>" + evaluation_cell(run, source.eval_loss) + "</td>" : "") + "</tr>\n";
  }
  return html + "</table>\n";
}

std::string overlay(const char* title, const std::vector<ReportedSource>& sources,
                    std::span<const ChartPoint> ReportedSource::* curve, size_t most_points) {
  Chart chart{.allow_logarithmic = true};
  for (size_t index = std::min(sources.size(), kMostDrawn); index-- > 0;) {
    const ReportedSource& source = sources[index];
    if (!(source.*curve).empty())
      chart.lines.push_back({thinned(source.*curve, most_points), source.name, line_classes(index)});
  }
  if (chart.lines.empty()) return "";
  return figure(title, chart, sources.size() > kMostDrawn ? fmt::format("of the first {}", kMostDrawn) : "");
}

}  // namespace

std::string sources_section(const ReportedRun& run) {
  const std::vector<ReportedSource> sources = run.sources();
  if (sources.empty()) return "";
  return "<h2>Sources</h2>\n" + table(run, sources) +
         figure_grid(overlay("Training loss", sources, &ReportedSource::loss, kMostTrainingPoints) +
                     overlay("Evaluation loss", sources, &ReportedSource::eval_loss, kMostChartPoints));
}

}  // namespace upcast
