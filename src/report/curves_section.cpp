#include "src/report/curves_section.h"

#include <fmt/format.h>

#include <map>
#include <vector>

#include "src/report/curves.h"
#include "src/report/markup.h"

namespace upcast {
namespace {

constexpr std::string_view kClassPrefix = "eval_f1/";
constexpr size_t kMostClassCharts = 24;

std::string figure(std::string_view title, const std::vector<ChartPoint>& points, bool allow_logarithmic) {
  if (points.empty()) return "";
  return fmt::format("<figure><figcaption>{} <small>last {}</small></figcaption>{}</figure>\n",
                     escaped(title), short_number(points.back().value), chart_svg(points, allow_logarithmic));
}

std::string grid_of(const std::string& figures) {
  return "<div class=\"curves\">\n" + figures + "</div>\n";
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
    figures += figure(next->second->first.substr(kClassPrefix.size()), next->second->second, false);
  return fmt::format("<h2>Evaluation F1 by class</h2>\n<p>{} of {} classes, lowest first</p>\n{}", shown,
                     by_score.size(), grid_of(figures));
}

}  // namespace

std::string curves_section(const std::filesystem::path& metrics) {
  Series series = read_series(metrics);
  std::string figures;
  for (const auto& [field, title, allow_logarithmic] : known_curves())
    figures += figure(title, series[field], allow_logarithmic);
  return figures.empty() ? "" : "<h2>Curves</h2>\n" + grid_of(figures) + class_curves(series);
}

}  // namespace upcast
