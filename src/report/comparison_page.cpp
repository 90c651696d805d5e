// A comparison as a page: the table, and the runs' curves over each other.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "src/report/comparison.h"
#include "src/report/markup.h"

namespace upcast {
namespace {

constexpr std::string_view kStyle = R"(body { max-width: 84rem; --chart-width: 30rem; --chart-height: 14rem; }
table { max-height: 24rem; overflow-y: auto; }
th, .legend { position: sticky; top: 0; background: var(--paper); }
.legend { z-index: 1; margin: 0; padding: .5rem 0; }
.best { font-weight: bold; }
.best .key { border-top-width: 5px; }
.wrong .key { border-top-style: dashed; }
.run polyline { stroke-width: 1.4; }
.best polyline { stroke-width: 3; }
.wrong polyline { stroke-dasharray: 5 4; }
@media (max-width: 30rem) { .legend { position: static; } }
)";

std::string classes_of(const Comparison& comparison, size_t row) {
  return line_classes(row) + (comparison.rows[row].is_best ? " best" : "") +
         (comparison.rows[row].went_wrong ? " wrong" : "");
}

std::string url_of(const std::filesystem::path& path) {
  std::string url;
  for (const unsigned char byte : path.string()) {
    const bool plain =
        (byte < 128 && std::isalnum(byte) != 0) || byte == '/' || byte == '.' || byte == '-' || byte == '_';
    url += plain ? std::string(1, static_cast<char>(byte)) : fmt::format("%{:02X}", byte);
  }
  return url;
}

std::string name_of(const Comparison::Row& row) {
  const std::string label = escaped(row.label);
  return fmt::format(
      R"(<span class="key"></span>{}{})",
      row.report.empty() ? label : fmt::format(R"(<a href="{}">{}</a>)", url_of(row.report), label),
      row.is_best ? " *" : "");
}

std::string table(const Comparison& comparison) {
  std::string html = "<table><tr><th>run</th>";
  for (const std::string& column : comparison.columns) html += fmt::format("<th>{}</th>", escaped(column));
  for (size_t row = 0; row < comparison.rows.size(); ++row) {
    html += fmt::format("</tr>\n<tr class=\"{}\"><td>{}</td>", classes_of(comparison, row),
                        name_of(comparison.rows[row]));
    for (const std::string& cell : comparison.rows[row].cells)
      html += fmt::format("<td>{}</td>", cell.empty() ? "&ndash;" : escaped(cell));
  }
  return html + "</tr></table>\n";
}

std::string legend(const Comparison& comparison) {
  const size_t named = std::min(comparison.rows.size(), kColouredLines);
  std::string html = "<p class=\"legend\">";
  for (size_t row = 0; row < named; ++row)
    html += fmt::format(R"(<span class="{}">{}</span>)", classes_of(comparison, row),
                        name_of(comparison.rows[row]));
  if (const size_t others = comparison.rows.size() - named; others > 0)
    html += fmt::format(R"(<span style="--line: #8b94a3"><span class="key"></span>{} more</span>)", others);
  return html + "</p>\n";
}

std::string overlay(const Comparison& comparison, const Curve& curve) {
  std::vector<ChartLine> lines;
  for (size_t row = comparison.rows.size(); row-- > 0;) {
    const Comparison::Row& run = comparison.rows[row];
    if (const auto found = run.series.find(curve.field); found != run.series.end() && !found->second.empty())
      lines.push_back({found->second, run.label, classes_of(comparison, row), !run.went_wrong});
  }
  if (lines.empty()) return "";
  return figure(curve.title, {.lines = std::move(lines),
                              .allow_logarithmic = curve.allow_logarithmic,
                              .cuts_spikes = curve.allow_logarithmic});
}

}  // namespace

std::string comparison_page(const Comparison& comparison) {
  const size_t runs = comparison.rows.size();
  const std::string title = fmt::format("Comparison of {} run{}", runs, runs == 1 ? "" : "s");
  std::string html = page_start(title, std::string(kStyle) + lines_style(runs)) + "<h1>" + title + "</h1>\n";
  for (const std::string& verdict : comparison.verdicts) html += fmt::format("<p>{}</p>\n", escaped(verdict));
  html += table(comparison);
  for (const std::string& note : comparison.notes)
    html += fmt::format("<p class=\"note\">{}</p>\n", escaped(note));

  std::string figures;
  for (const Curve& curve : known_curves()) figures += overlay(comparison, curve);
  if (!figures.empty()) {
    html += fmt::format(
        "<h2>Curves</h2>\n<p class=\"note\">Point at a row, a name or a curve to single out its run. A "
        "dashed run failed, or its loss blew up. A curve of over {} points is drawn as means.</p>\n{}{}",
        kMostComparedPoints, legend(comparison), figure_grid(figures));
  }
  return html + "</html>\n";
}

}  // namespace upcast
