// Where a run stands: all that it needs to go on, besides its tensors.
#pragma once

#include <optional>
#include <string>

#include "src/data/batch_plan.h"
#include "src/support/json.h"
#include "src/train/loss_scaler.h"
#include "src/train/schedule.h"

namespace upcast {

enum class Ending {
  finished,     // at the last step, or by early stopping
  paused,       // at train.stop_after_steps
  interrupted,  // by a signal, the STOP file or the time limit
};

struct Progress {
  int64_t step = 0;  // updates done
  int64_t tokens = 0;
  int64_t overflow_retries = 0;
  std::optional<double> loss;               // of the last update
  std::optional<LossScaler::State> scaler;  // unset unless the loss is scaled
  std::string adapter;                      // hash_parameters(), as of the last save

  int64_t examples = 0;  // in the training data
  Position plan_start;   // where the present data, order and batch size took over
  std::optional<Ramp> ramp;

  // The first update on the present base and data, to judge the end by.
  struct FirstUpdate {
    double loss = 0;
    ExampleIndices examples;
  };
  std::optional<FirstUpdate> first_update;
  bool diverged = false;  // judged when the run finishes

  struct Score {
    int64_t step = 0;
    double loss = 0;
    std::optional<double> accuracy;
    std::optional<double> end_accuracy;
  };
  std::string scored_on;  // a hash of the evaluation data and the base that are behind these scores
  std::optional<Score> first_evaluation;  // of step 0, which is no candidate for the best
  std::optional<Score> latest_evaluation;
  std::optional<Score> best_evaluation;
  int64_t evaluations_since_best = 0;

  BatchPlan batches(const Config& config) const;
  int64_t total_steps(const Config& config) const;
  RateCurve curve(const Config& config) const { return {config.optimizer, total_steps(config), ramp}; }

  // The evaluation of the current step, if there is one.
  std::optional<double> eval_loss() const;
  void record_evaluation(const Score& score);
  bool stopped_early(const Config& config) const;
  // `finished` or `paused`, if the run has got there.
  std::optional<Ending> ending(const Config& config) const;
  // Of a run that diverged: whether `candidate` is its best step, and is not far above its start.
  bool has_sound_step(int64_t candidate) const;
  // The step that checkpoint.result means.
  int64_t result_step(const Config& config) const;

  Json json() const;  // for a checkpoint's manifest
  static Progress from_json(const Json& json);
};

bool result_is_best(const Config& config);

// Whether `loss` is over twice `start`, and by more than a small loss varies by itself.
bool is_far_above(double loss, double start);

}  // namespace upcast
