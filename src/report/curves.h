// The figures of metrics.jsonl that get a chart, and their values over a run.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "src/report/chart.h"

namespace upcast {

struct Curve {
  std::string field;
  std::string title;
  bool allow_logarithmic = false;
};

// In the order in which a page shows them.
std::vector<Curve> known_curves();

// By field. A value that was not finite is left out.
using Series = std::map<std::string, std::vector<ChartPoint>>;

Series read_series(const std::filesystem::path& metrics);

// Without fp16 the loss scale is always 1, and is not worth a chart.
bool is_loss_scaled(const std::vector<ChartPoint>& scales);

}  // namespace upcast
