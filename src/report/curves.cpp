#include "src/report/curves.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "src/report/metrics_file.h"

namespace upcast {
namespace {

struct Figure {
  const char* field;
  const char* title;
  bool allow_logarithmic = false;
};

// Each has a chart for training, and one for evaluation, where the records have that figure.
constexpr std::array kMeasures = {
    Figure{"loss", "loss", true},
    Figure{"token_accuracy", "token accuracy"},
    Figure{"end_token_accuracy", "end token accuracy"},
    Figure{"accuracy", "accuracy"},
    Figure{"f1", "F1, mean over the classes"},
    Figure{"margin", "margin"},
    Figure{"mean_reward", "mean reward"},
    Figure{"rewards/accuracies", "reward accuracy"},
    Figure{"rewards/margins", "reward margin"},
    Figure{"rewards/chosen", "reward, chosen"},
    Figure{"rewards/rejected", "reward, rejected"},
    Figure{"logps/chosen", "log-probability, chosen"},
    Figure{"logps/rejected", "log-probability, rejected"},
    Figure{"kl", "KL estimate"},
    Figure{"nll_loss", "NLL loss"},
    Figure{"log_odds_ratio", "log odds ratio"},
    Figure{"log_odds_chosen", "log odds, chosen"},
};

constexpr std::array kUpdateCurves = {
    Figure{"grad_norm", "Gradient norm, before clipping", true},
    Figure{"learning_rate", "Learning rate"},
    Figure{"loss_scale", "Loss scale", true},
    Figure{"tokens_per_second", "Tokens per second", true},
};

}  // namespace

std::vector<Curve> known_curves() {
  std::vector<Curve> curves;
  for (const auto& [field, title, allow_logarithmic] : kMeasures) {
    curves.push_back({field, fmt::format("Training {}", title), allow_logarithmic});
    curves.push_back({fmt::format("eval_{}", field), fmt::format("Evaluation {}", title), allow_logarithmic});
  }
  for (const auto& [field, title, allow_logarithmic] : kUpdateCurves)
    curves.push_back({field, title, allow_logarithmic});
  return curves;
}

Series read_series(const std::filesystem::path& metrics) {
  Series series;
  for_each_metric(metrics, [&](const Json& record) {
    for (const auto& [field, value] : record.items()) {
      if (value.is_number()) series[field].push_back({record.at("step").get<double>(), value.get<double>()});
    }
  });
  return series;
}

bool is_loss_scaled(const std::vector<ChartPoint>& scales) {
  return std::ranges::any_of(scales, [](const ChartPoint& point) { return point.value != 1; });
}

}  // namespace upcast
