#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "src/report/markup.h"
#include "src/report/sections.h"

namespace upcast {
namespace {

constexpr std::string_view kClassPrefix = "eval_f1/";
constexpr size_t kMostClassCharts = 24;

std::string single(const std::string& title, const std::vector<ChartPoint>& points, bool allow_logarithmic) {
  return figure(title, {.lines = {{points, title}}, .allow_logarithmic = allow_logarithmic},
                "last " + short_number(points.back().value));
}

std::string class_curves(const Series& series) {
  std::multimap<double, const Series::value_type*> by_score;
  for (const auto& entry : series) {
    if (entry.first.starts_with(kClassPrefix)) by_score.emplace(entry.second.back().value, &entry);
  }
  if (by_score.empty()) return "";
  std::string figures;
  size_t shown = 0;
  for (auto next = by_score.begin(); next != by_score.end() && shown < kMostClassCharts; ++next, ++shown)
    figures += single(next->second->first.substr(kClassPrefix.size()), next->second->second, false);
  return fmt::format(
      "<details><summary>Evaluation F1 of {} of the {} classes, lowest first</summary>\n{}</details>\n",
      shown, by_score.size(), figure_grid(figures));
}

}  // namespace

std::string other_curves(const ReportedRun& run) {
  std::string figures;
  for (const auto& [field, title, allow_logarithmic] : known_curves()) {
    const auto found = run.series.find(field);
    if (found == run.series.end() || field == "loss" || field == "eval_loss") continue;
    if (field != "loss_scale" || is_loss_scaled(found->second))
      figures += single(title, found->second, allow_logarithmic);
  }
  return figures.empty() ? "" : figure_grid(figures) + class_curves(run.series);
}

}  // namespace upcast
