// The training loop: updates, evaluations and checkpoints, until the run is finished or asked to stop.
#pragma once

#include "src/checkpoint/checkpoint_writer.h"
#include "src/data/token_store.h"
#include "src/engine/engine.h"
#include "src/train/overview.h"
#include "src/train/progress.h"
#include "src/train/samples.h"

namespace upcast {

struct Training {
  const Config& config;
  const Model& model;  // whose first adapter set has the parameters of `progress`. A reference may follow
  const Objective& objective;
  StoreRef train;
  std::optional<StoreRef> eval;
  std::string scored_on;  // what Progress::scored_on is for this evaluation data and base
  std::string base;       // a hash of all that decides what the base computes
  Progress progress;
  const Checkpoint* resumed = nullptr;  // has the optimizer's moments
  const Samples* samples = nullptr;     // null if none are taken
  bool is_saved = false;                // whether the output holds a checkpoint of the starting step

  // What every checkpoint holds besides the progress, the parameters and the moments.
  CheckpointState record;
  std::vector<SavedTensor> attachments;

  // Called after each pass over a batch. It may throw.
  std::function<void()> after_pass;
};

struct Outcome {
  Ending ending;
  Progress progress;
  Json figures;       // of this launch, for the summary: its hardware, plan and speed
  std::string trace;  // on rank 0, with train.trace

  bool has_diverged() const { return ending == Ending::finished && progress.diverged; }
};

// Collective. It always ends with a committed checkpoint. The engine's adapter sets have the buffers of
// `training.model`, and its base was loaded under `plan`. Updates go into `trace`, unless that is null.
Outcome train(Engine& engine, const Training& training, const TrainingPlan& plan, Trace* trace,
              const OutputLease& lease);

}  // namespace upcast
