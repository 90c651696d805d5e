// Figures of summary.json and merge_report.json, shown under their own names.
#include <algorithm>
#include <cmath>
#include <map>

#include "src/report/markup.h"
#include "src/report/sections.h"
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

std::string tensors_table(const Json& tensors) {
  std::multimap<double, const Json*> by_kept;
  for (const Json& tensor : tensors) {
    if (!tensor.is_object()) continue;
    const Json kept = tensor.value("delta_kept", Json());
    by_kept.emplace(kept.is_number() ? kept.get<double>() : INFINITY, &tensor);
  }
  if (by_kept.empty()) return "";
  Json rows = Json::array();
  for (const auto& [kept, tensor] : by_kept) {
    if (rows.size() < kMostTensorRows) rows.push_back(*tensor);
  }
  return fmt::format("<details><summary>{} of {} tensors, least delta kept first</summary>\n{}</details>\n",
                     rows.size(), by_kept.size(), object_table(rows));
}

}  // namespace

std::string figure_list(const Json& object) {
  std::string html;
  for (const auto& [key, value] : object.items()) {
    if (!value.is_primitive() || key == "format_version") continue;
    html += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", label(key), cell(key, value));
  }
  return html.empty() ? "" : "<dl>" + html + "</dl>\n";
}

std::string object_table(const Json& rows) {
  if (!rows.is_array() || rows.empty() || !rows.front().is_object()) return "";
  std::string html = "<table><tr>";
  for (const auto& column : rows.front().items()) html += fmt::format("<th>{}</th>", label(column.key()));
  for (const Json& row : rows) {
    if (!row.is_object()) continue;
    html += "</tr>\n<tr>";
    for (const auto& column : rows.front().items())
      html += fmt::format("<td>{}</td>", cell(column.key(), row.value(column.key(), Json())));
  }
  return html + "</tr></table>\n";
}

std::string merge_details(const std::string& folder, const Json& report) {
  std::string html = figure_list(report);
  if (report.contains("overall")) {
    html +=
        "<p>Delta kept is the share of the adapter's change that survived rounding. Noise and delta size are "
        "relative to the base weights.</p>\n" +
        figure_list(report.at("overall"));
  }
  if (report.contains("losses")) html += "<p>Evaluation loss:</p>\n" + figure_list(report.at("losses"));
  return fmt::format("<details><summary>The merge in {}</summary>\n{}{}</details>\n", escaped(folder), html,
                     tensors_table(report.value("tensors", Json::array())));
}

}  // namespace upcast
