// What a run's folder says of it. Any of its files may be missing, or be of an earlier release.
#pragma once

#include <optional>
#include <span>

#include "src/config/config.h"
#include "src/report/curves.h"
#include "src/report/journal.h"
#include "src/support/json.h"

namespace upcast {

// A source of data.train, a set of data.eval, or both under one name.
struct ReportedSource {
  std::string name;
  double examples = 0;  // that were trained on
  std::span<const ChartPoint> loss;
  std::span<const ChartPoint> eval_loss;
};

struct ReportedRun {
  explicit ReportedRun(const std::filesystem::path& folder);

  std::filesystem::path output;
  std::optional<Config> config;
  Json summary = Json::object();  // empty while it trains, and after a failure
  Series series;
  Journal journal;

  // Of summary.json.
  std::optional<double> figure(const char* key) const;
  bool says(const char* key) const { return summary.value(key, Json()) == true; }

  std::span<const ChartPoint> curve(const std::string& field) const;
  int64_t steps() const;
  int64_t result_step() const;
  // Those that have figures of their own, in the config's order. They refer to `series`.
  std::vector<ReportedSource> sources() const;
  // What step 0 evaluates: "the base", "the starting adapter".
  std::string baseline() const;
};

std::optional<double> value_at(std::span<const ChartPoint> points, int64_t step);

// The means of the first and of the last twentieth of a training curve, which is not empty.
std::pair<double, double> ends_of(std::span<const ChartPoint> points);

}  // namespace upcast
