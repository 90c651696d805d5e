// Where a run stands: all that it needs to go on, besides its tensors.
#pragma once

#include <optional>

#include "src/support/json.h"
#include "src/train/schedule.h"

namespace upcast {

struct Progress {
  int64_t step = 0;  // updates done
  int64_t tokens = 0;
  int64_t overflow_retries = 0;
  std::optional<double> loss;               // of the last update
  std::optional<LossScaler::State> scaler;  // unset unless the loss is scaled

  struct Score {
    int64_t step = 0;
    double loss = 0;
  };
  std::optional<Score> latest_evaluation;
  std::optional<Score> best_evaluation;
  int64_t evaluations_since_best = 0;

  // The evaluation of the current step, if there is one.
  std::optional<double> eval_loss() const;
  void record_evaluation(double value);

  Json json() const;  // for a checkpoint's manifest
  static Progress from_json(const Json& json);
};

}  // namespace upcast
