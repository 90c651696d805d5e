// Where a run stands: all that it needs to go on, besides its tensors.
#pragma once

#include <optional>
#include <string>

#include "src/data/batching.h"
#include "src/support/json.h"
#include "src/support/metrics.h"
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
  struct Source {
    int64_t examples = 0;
    std::string fingerprint;
  };
  std::vector<Source> sources;
  Position plan_start;  // where the present data, order and batch size took over
  // Batches in tokens cannot be counted without the data, which a later command may lack or have changed.
  int64_t last_step_in_tokens = 0;  // that train.epochs gives
  Position position;                // as of the last save
  std::optional<Ramp> ramp;

  // The first update on the present base and data: the baseline for detecting divergence at the
  // end of the run.
  struct FirstUpdate {
    double loss = 0;
    ExampleIndices examples;
  };
  std::optional<FirstUpdate> first_update;
  bool diverged = false;  // judged when the run finishes

  struct Score {
    int64_t step = 0;
    double loss = 0;
    Metrics metrics;
  };
  std::string scored_on;  // a hash of the evaluation data and the base that are behind these scores
  std::optional<Score> first_evaluation;  // of step 0, which is no candidate for the best
  std::optional<Score> latest_evaluation;
  std::optional<Score> best_evaluation;
  int64_t evaluations_since_best = 0;

  // Notes what later commands must know of the training data. plan_start must be settled.
  void take_data(const Config& config, const TokenStore& train);
  // Only batches in tokens need the counts.
  BatchPlan batches(const Config& config, std::span<const int32_t> token_counts = {}) const;
  int64_t total_steps(const Config& config) const;
  RateCurve curve(const Config& config) const { return {config.optimizer, total_steps(config), ramp}; }

  // The evaluation of the current step, if there is one.
  std::optional<double> eval_loss() const;
  void record_evaluation(const Score& score);
  bool stopped_early(const Config& config) const;
  // `finished` or `paused` if the run has reached that point, and nothing if it has work left.
  std::optional<Ending> ending(const Config& config) const;
  // For a run that diverged: whether `candidate` is still usable. It must be the best step and not the last,
  // with an evaluation loss that is not far above that of step 0.
  bool has_sound_step(int64_t candidate) const;
  // The step that checkpoint.result means.
  int64_t result_step(const Config& config) const;

  Json json() const;  // for a checkpoint's manifest
  static Progress from_json(const Json& json);
};

bool result_is_best(const Config& config);

// Whether `loss` is over twice `start`, and also higher by a fixed margin, so that noise in a
// tiny loss is ignored.
bool is_far_above(double loss, double start);

}  // namespace upcast
