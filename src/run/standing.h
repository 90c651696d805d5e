// How a run has done so far, read from its folder alone. The run may be training meanwhile.
#pragma once

#include "src/checkpoint/checkpoint.h"
#include "src/report/curves.h"
#include "src/train/progress.h"

namespace upcast {

enum class RunState { finished, stopped, running_or_killed, diverged, failed, not_started };
template <>
inline constexpr auto kWords<RunState> =
    std::array{"finished", "stopped", "running or killed", "diverged", "failed", "not started"};

struct Standing {
  std::string label;
  fs::path folder;
  RunState state = RunState::not_started;
  Config config;                      // of its latest launch
  bool config_is_as_written = false;  // if not, `config` may hold edits that nothing was trained with
  int64_t steps = 0;
  std::optional<int64_t> total_steps;

  std::optional<double> training_loss;  // the mean over the last tenth of the steps, and at least five
  bool has_blown_up = false;            // that is far above the first loss, whatever the state
  // The evaluation that checkpoint.result means or, if that step has none, the latest. Never that of step 0.
  std::optional<Progress::Score> result;
  std::optional<Progress::Score> best;

  // What the scores were measured with, as the newest checkpoint records it. The base's hashes are among the
  // fingerprints, as "model.path" and "model.weights". Without a checkpoint: `config`, and no fingerprints.
  Config scored_with;
  Json scored_settings;  // its result_settings()
  Fingerprints fingerprints;

  Series series;  // the known curves, thinned

  bool went_wrong() const { return state == RunState::diverged || state == RunState::failed; }
  // The result's, for an objective that has one.
  std::optional<double> accuracy() const;
};

bool holds_run(const fs::path& folder);

// A folder that holds no run is `not_started`. Throws InputError if the run's config.yaml is invalid.
Standing read_standing(const fs::path& folder, std::string label);

}  // namespace upcast
