#include "src/report/html_report.h"

#include <fmt/format.h>

#include <algorithm>

#include "src/report/markup.h"
#include "src/report/sections.h"
#include "src/support/files.h"

namespace upcast {
namespace {

constexpr std::string_view kStyle = R"(.verdict { margin: 1.2rem 0; padding: .8rem 1rem; border-radius: 6px;
  border-left: 6px solid var(--tone); background: color-mix(in srgb, var(--tone) 13%, var(--paper)); }
.good { --tone: #1f9d55; }
.caution, .warnings { --tone: #dd9200; }
.bad, mark { --tone: #dc3545; }
.unknown { --tone: #8b94a3; }
.verdict strong { display: block; font-size: 1.2rem; line-height: 1.3; }
.verdict p { margin: .4rem 0 0; }
.verdict pre, kbd { display: block; margin: .4rem 0 0; padding: .5rem .7rem; background: var(--paper);
  border-radius: 4px; }
kbd { user-select: all; }
pre, kbd { white-space: pre-wrap; font: 13px/1.4 ui-monospace, monospace; }
dl { display: grid; grid-template-columns: repeat(auto-fill, minmax(10rem, 1fr)); gap: .6rem 1rem; }
dd { margin: 0; }
.key-figures { grid-template-columns: repeat(auto-fit, minmax(10rem, 1fr)); }
.key-figures dd { font-size: clamp(1rem, 4vw, 1.2rem); font-weight: 600; }
.loss { --chart-height: clamp(13rem, 32vw, 19rem); }
.evaluation { --line: #e0730f; }
.evaluation polyline { stroke-width: 2.4; }
.evaluation .dot { stroke-width: 7; }
.start, .resume { --line: var(--faint); }
.mark * { fill: none; stroke: var(--line); stroke-width: 1.2; }
.start line { stroke-dasharray: 7 4; }
.start .key { border-top-style: dashed; }
.resume line { stroke-dasharray: 2 3; }
.resume .key { width: 0; height: 1rem; border: 0; border-left: 2px dotted var(--line); }
.best-step circle { stroke: var(--ink); stroke-width: 2; }
.best-step .key { width: 10px; height: 10px; border: 2px solid var(--ink); border-radius: 50%; }
.sample { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(21rem, 100%), 1fr)); gap: 0 1.5rem;
  align-items: start; padding: .4rem 0; }
.sample + .sample { border-top: 1px solid var(--rule); }
.passage { margin: .4rem 0; padding-left: .6rem; border-left: 3px solid var(--line); }
.asked .passage { border-color: var(--rule); }
.passage small, .passage em, .sample summary, li small { color: var(--faint); }
.passage p { margin: 0; white-space: pre-wrap; max-height: 16rem; overflow-y: auto; }
.sources { white-space: normal; max-height: 26rem; overflow-y: auto; overflow-wrap: normal; }
.sources td:first-child { min-width: 4.5rem; padding-left: 1rem; overflow-wrap: anywhere; }
.sources .key { position: relative; float: left; top: .7em; width: .7rem; margin-left: -1rem; border-top-width: 3px; }
@media (max-width: 30rem) { .sources { font-size: 13px; } .sources th, .sources td { padding-right: .5rem; } }
mark { color: inherit; background: color-mix(in srgb, var(--tone) 25%, var(--paper)); padding: 0 .3rem;
  border-radius: 3px; }
ul { list-style: none; padding: 0; margin: 0; }
.warnings li { margin: .5rem 0; padding-left: .6rem; border-left: 3px solid var(--tone); white-space: pre-wrap; }
.warnings small { display: block; }
summary { cursor: pointer; padding: .3rem 0; }
.more { --chart-width: 17rem; --chart-height: 6.5rem; font-size: 14px; }
)";

std::string folded(const std::string& title, const std::string& html) {
  return html.empty() ? "" : fmt::format("<details><summary>{}</summary>\n{}</details>\n", title, html);
}

std::string warning_item(const std::string& when, const std::string& text) {
  return fmt::format("<li><small>{}</small>{}</li>\n", escaped(when), escaped(text));
}

std::vector<std::string> launch_warnings(const Journal& journal) {
  std::vector<std::string> items;
  items.reserve(journal.warnings.size());
  for (const auto& [step, text] : journal.warnings)
    items.push_back(warning_item(step == 0 ? "At the start" : fmt::format("At step {}", step), text));
  return items;
}

std::string warnings_section(const std::vector<std::string>& items, bool is_full) {
  constexpr size_t kMostUnfolded = 8;
  if (items.empty()) return "";
  std::string first, rest;
  for (size_t i = 0; i < items.size(); ++i) (i < kMostUnfolded ? first : rest) += items[i];
  const auto list = [](const std::string& html) { return "<ul class=\"warnings\">\n" + html + "</ul>\n"; };
  return "<h2 id=\"warnings\">Warnings</h2>\n" + list(first) +
         (rest.empty() ? "" : folded(fmt::format("{} more", items.size() - kMostUnfolded), list(rest))) +
         (is_full ? fmt::format("<p class=\"note\">A run keeps its first {} warnings.</p>\n", kMostWarnings)
                  : "");
}

std::string outputs_section(const std::vector<ReportedOutput>& outputs) {
  std::string items;
  for (const ReportedOutput& output : outputs)
    items += fmt::format("<li><b>{}</b> holds {}</li>\n", escaped(output.folder), escaped(output.contents));
  return items.empty() ? "" : "<h2>Outputs</h2>\n<ul>\n" + items + "</ul>\n";
}

std::string more_section(const ReportedRun& run, const std::string& merges) {
  const fs::path config = run.output / "config.yaml";
  const std::string html =
      other_curves(run) + folded("Summary, speed and hardware", figure_list(run.summary)) +
      folded("Precision and memory", object_table(run.summary.value("precision", Json()))) + merges +
      folded("Config", fs::exists(config) ? "<pre>" + escaped(read_file(config, 1 << 26)) + "</pre>\n" : "");
  return html.empty() ? "" : "<h2>Other figures</h2>\n<div class=\"more\">\n" + html + "</div>\n";
}

}  // namespace

std::string html_report(const fs::path& output, const std::vector<ReportedOutput>& outputs) {
  const ReportedRun run(output);
  std::vector<std::string> warnings = launch_warnings(run.journal);
  std::string merges;
  bool is_merged = false;
  for (const auto& [folder, contents, merge_report, is_result] : outputs) {
    if (!fs::exists(merge_report)) continue;
    const Json report = read_json(merge_report, int64_t{1} << 30);
    for (const Json& warning : report.value("warnings", Json::array())) {
      if (warning.is_string()) warnings.push_back(warning_item("The merge in " + folder, warning));
    }
    merges += merge_details(folder, report);
    is_merged |= is_result;
  }
  return page_start(run.output.filename().string(), std::string(kStyle) + lines_style(run.sources().size())) +
         opening_section(run, is_merged, warnings.size()) + loss_section(run) + samples_section(run) +
         sources_section(run) + warnings_section(warnings, run.journal.warnings.size() >= kMostWarnings) +
         outputs_section(outputs) + more_section(run, merges) + "</html>\n";
}

}  // namespace upcast
