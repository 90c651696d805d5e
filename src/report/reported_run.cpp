#include "src/report/reported_run.h"

#include <algorithm>
#include <fstream>

#include "src/report/metrics_file.h"

namespace upcast {

ReportedRun::ReportedRun(const std::filesystem::path& folder)
    : output(folder.has_filename() ? folder : folder.parent_path()),
      series(read_series(output / kMetricsFileName)),
      journal(read_journal(output)) {
  if (has_run_config(output)) config = load_config(output.string(), {});
  // A training job may remove it at any moment.
  Json found = Json::parse(std::ifstream(output / "summary.json"), nullptr, /*allow_exceptions=*/false);
  if (found.is_object()) summary = std::move(found);
}

std::optional<double> ReportedRun::figure(const char* key) const {
  const Json value = summary.value(key, Json());
  return value.is_number() ? std::optional(value.get<double>()) : std::nullopt;
}

std::span<const ChartPoint> ReportedRun::curve(const std::string& field) const {
  const auto found = series.find(field);
  return found == series.end() ? std::span<const ChartPoint>() : found->second;
}

int64_t ReportedRun::steps() const {
  return static_cast<int64_t>(
      figure("steps").value_or(curve("step").empty() ? 0 : curve("step").back().step));
}

int64_t ReportedRun::result_step() const {
  return static_cast<int64_t>(figure("result_step").value_or(steps()));
}

std::vector<ReportedSource> ReportedRun::sources() const {
  constexpr std::string_view kExamples = "examples/";
  std::vector<ReportedSource> all;
  const auto named = [&](const std::string& name) -> ReportedSource& {
    const auto found = std::ranges::find(all, name, &ReportedSource::name);
    return found == all.end() ? all.emplace_back(ReportedSource{name}) : *found;
  };
  if (config) {
    for (const DataSource& source : config->data.train) named(source.name);
    for (const DataSource& set : config->data.eval.fraction ? config->data.train : config->data.eval.sources)
      named(set.name).eval_loss = curve("eval_" + set.name + "_loss");
  }
  // An earlier launch may have had other sources than the config has now.
  for (const auto& [field, counts] : series) {
    if (!field.starts_with(kExamples)) continue;
    ReportedSource& source = named(field.substr(kExamples.size()));
    for (const ChartPoint& count : counts) source.examples += count.value;
    source.loss = curve("loss/" + source.name);
  }
  std::erase_if(all, [](const auto& source) { return source.loss.empty() && source.eval_loss.empty(); });
  return all;
}

std::string ReportedRun::baseline() const {
  if (config && config->adapter.init_from) return "the starting adapter";
  return config && config->objective.scores() ? "the base with an untrained head" : "the base";
}

std::optional<double> value_at(std::span<const ChartPoint> points, int64_t step) {
  const auto found = std::ranges::find(points, static_cast<double>(step), &ChartPoint::step);
  return found == points.end() ? std::nullopt : std::optional(found->value);
}

std::pair<double, double> ends_of(std::span<const ChartPoint> points) {
  const size_t count = std::max(points.size() / 20, std::clamp<size_t>(points.size() / 2, 1, 3));
  return {mean_of(points.first(count)).value, mean_of(points.last(count)).value};
}

}  // namespace upcast
