// A comparison as a page: the table, and the runs' curves over each other.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "src/report/comparison.h"
#include "src/report/markup.h"

namespace upcast {
namespace {

// For the first rows, on light paper and on dark. More cannot be told apart, so the other runs are grey.
constexpr std::array kColours = {"#2f7de1", "#e8801a", "#2ca05a", "#d9434e", "#9966d6",
                                 "#17a9b8", "#d96bb4", "#a5743f", "#a3a821"};

constexpr std::string_view kStyle = R"(body { max-width: 84rem; }
table { max-height: 24rem; overflow-y: auto; font-variant-numeric: tabular-nums; }
th, .legend { position: sticky; top: 0; background: var(--paper); }
a { color: inherit; }
.note { color: var(--faint); margin: .3rem 0; }
.curves { grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr)); }
svg text { font-size: 10px; }
.run { --line: #8b94a3; }
.best { font-weight: bold; }
.key { display: inline-block; width: 1.4rem; margin-right: .4rem; vertical-align: middle;
  border-top: 2px solid var(--line); }
.best .key { border-top-width: 5px; }
.wrong .key { border-top-style: dashed; }
.legend { display: flex; flex-wrap: wrap; gap: .1rem 1.2rem; padding: .5rem 0; margin: 0 0 .5rem; }
.run polyline { stroke-width: 1.1; }
g.other { opacity: .35; }
.best polyline { stroke-width: 2.6; }
.wrong polyline { stroke-dasharray: 4 3; }
body:has(.run:hover) g.run { opacity: var(--chosen, .12); }
)";

std::string style_of(const Comparison& comparison) {
  std::string style(kStyle);
  for (size_t row = 0; row < comparison.rows.size(); ++row) {
    if (row < kColours.size()) style += fmt::format(".r{} {{ --line: {}; }}\n", row, kColours.at(row));
    style += fmt::format("body:has(.r{0}:hover) .r{0} {{ --chosen: 1; }}\n", row);
  }
  return style;
}

std::string classes_of(const Comparison& comparison, size_t row) {
  return fmt::format("run r{}{}{}{}", row, row < kColours.size() ? "" : " other",
                     comparison.rows[row].is_best ? " best" : "",
                     comparison.rows[row].went_wrong ? " wrong" : "");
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
  const size_t named = std::min(comparison.rows.size(), kColours.size());
  std::string html = "<p class=\"legend\">";
  for (size_t row = 0; row < named; ++row)
    html += fmt::format(R"(<span class="{}">{}</span>)", classes_of(comparison, row),
                        name_of(comparison.rows[row]));
  if (const size_t others = comparison.rows.size() - named; others > 0)
    html += fmt::format(R"(<span style="--line: #8b94a3"><span class="key"></span>{} more</span>)", others);
  return html + "</p>\n";
}

std::string figure(const Comparison& comparison, const Curve& curve) {
  std::vector<ChartLine> lines;
  for (size_t row = comparison.rows.size(); row-- > 0;) {
    const Comparison::Row& run = comparison.rows[row];
    if (const auto found = run.series.find(curve.field); found != run.series.end() && !found->second.empty())
      lines.push_back({found->second, run.label, classes_of(comparison, row), !run.went_wrong});
  }
  if (lines.empty()) return "";
  const auto [svg, cut_off] = overlay_svg(lines, curve.allow_logarithmic);
  return fmt::format("<figure><figcaption>{}{}</figcaption>{}</figure>\n", curve.title,
                     cut_off > 0 ? fmt::format(" <small>{} off the scale</small>", cut_off) : "", svg);
}

}  // namespace

std::string comparison_page(const Comparison& comparison) {
  const size_t runs = comparison.rows.size();
  std::string html =
      page_start(fmt::format("Comparison of {} run{}", runs, runs == 1 ? "" : "s"), style_of(comparison));
  for (const std::string& verdict : comparison.verdicts) html += fmt::format("<p>{}</p>\n", escaped(verdict));
  html += table(comparison);
  for (const std::string& note : comparison.notes)
    html += fmt::format("<p class=\"note\">{}</p>\n", escaped(note));

  std::string figures;
  for (const Curve& curve : known_curves()) figures += figure(comparison, curve);
  if (!figures.empty()) {
    html += fmt::format(
        "<h2>Curves</h2>\n<p class=\"note\">Point at a row, a name or a curve to single out its run. A "
        "dashed run "
        "failed, or its loss blew up. A curve of over {} points is drawn as means.</p>\n{}<div "
        "class=\"curves\">\n{}</div>\n",
        kMostComparedPoints, legend(comparison), figures);
  }
  return html + "</html>\n";
}

}  // namespace upcast
