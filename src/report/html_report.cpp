#include "src/report/html_report.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "src/report/curves_section.h"
#include "src/report/markup.h"
#include "src/report/metrics_file.h"
#include "src/report/samples_section.h"
#include "src/support/files.h"
#include "src/support/log.h"

namespace upcast {
namespace {

constexpr size_t kMostTensorRows = 200;

std::string label(std::string key) {
  std::ranges::replace(key, '_', ' ');
  return escaped(key);
}

std::string cell(const std::string& key, const Json& value) {
  if (value.is_null()) return "&ndash;";
  if (value.is_string()) return escaped(value.get<std::string>());
  if (value.is_boolean()) return value.get<bool>() ? "yes" : "no";
  if (value.is_number() && key.find("bytes") != std::string::npos) return human_bytes(value.get<int64_t>());
  return value.is_number_float() ? short_number(value.get<double>()) : escaped(value.dump());
}

// The members of `object` that are single values.
std::string figures(const Json& object) {
  std::string html;
  for (const auto& [key, value] : object.items()) {
    if (!value.is_primitive() || key == "format_version") continue;
    html += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", label(key), cell(key, value));
  }
  return "<dl>" + html + "</dl>\n";
}

// `rows` are objects, and the first one's keys are the columns.
std::string table(const std::vector<Json>& rows) {
  if (rows.empty()) return "";
  std::string html = "<table><tr>";
  for (const auto& column : rows.front().items()) html += fmt::format("<th>{}</th>", label(column.key()));
  for (const Json& row : rows) {
    html += "</tr>\n<tr>";
    for (const auto& column : rows.front().items()) {
      html += fmt::format("<td>{}</td>", cell(column.key(), row.value(column.key(), Json())));
    }
  }
  return html + "</tr></table>\n";
}

std::vector<Json> rows_of(const Json& object, const char* key) {
  std::vector<Json> rows;
  for (const Json& row : object.value(key, Json::array())) {
    if (row.is_object()) rows.push_back(row);
  }
  return rows;
}

std::string merge_section(const std::string& folder, const Json& report) {
  std::string html = fmt::format("<h2>Merge</h2>\n<p>In {}</p>\n", escaped(folder));
  for (const Json& warning : report.value("warnings", Json::array())) {
    html += fmt::format("<p class=\"warning\">{}</p>\n", cell("", warning));
  }
  html += figures(report);
  if (report.contains("overall")) {
    html +=
        "<p>Delta kept is the share of the adapter's change that survived rounding. Noise and delta size are "
        "relative to the base weights.</p>\n" +
        figures(report.at("overall"));
  }
  if (report.contains("losses")) html += "<p>Evaluation loss:</p>\n" + figures(report.at("losses"));

  std::vector<Json> tensors = rows_of(report, "tensors");
  const size_t count = tensors.size();
  if (count == 0) return html;
  std::multimap<double, Json> by_kept;
  for (Json& tensor : tensors) {
    const Json kept = tensor.value("delta_kept", Json());
    by_kept.emplace(kept.is_number() ? kept.get<double>() : INFINITY, std::move(tensor));
  }
  tensors.clear();
  for (auto& [kept, tensor] : by_kept) {
    if (tensors.size() < kMostTensorRows) tensors.push_back(std::move(tensor));
  }
  return html +
         fmt::format("<details><summary>{} of {} tensors, least delta kept first</summary>\n{}</details>\n",
                     tensors.size(), count, table(tensors));
}

}  // namespace

std::string html_report(const fs::path& output, const std::vector<ReportedOutput>& outputs) {
  std::string html = page_start((output.has_filename() ? output : output.parent_path()).filename().string());

  const Json summary =
      fs::exists(output / "summary.json") ? read_json(output / "summary.json") : Json::object();
  std::vector<Json> rows;
  std::string merges;
  for (const auto& [folder, contents, merge_report] : outputs) {
    rows.push_back({{"output", folder}, {"holds", contents}});
    if (fs::exists(merge_report)) merges += merge_section(folder, read_json(merge_report, int64_t{1} << 30));
  }
  html += figures(summary) + table(rows) + curves_section(output / kMetricsFileName);
  html += samples_section(output / kSamplesFileName);
  if (summary.contains("precision")) html += "<h2>Precision</h2>\n" + table(rows_of(summary, "precision"));
  html += merges;
  if (fs::exists(output / "config.yaml")) {
    html +=
        fmt::format("<h2>Config</h2>\n<pre>{}</pre>\n", escaped(read_file(output / "config.yaml", 1 << 26)));
  }
  return html + "</html>\n";
}

}  // namespace upcast
