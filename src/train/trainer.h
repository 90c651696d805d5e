// The training loop: updates, evaluations and checkpoints, until the run is finished or asked to stop.
#pragma once

#include "src/checkpoint/lease.h"
#include "src/train/run.h"

namespace upcast {

enum class Ending {
  finished,     // at the last step, or by early stopping
  paused,       // at train.stop_after_steps
  interrupted,  // by a signal, the STOP file or the time limit
};

struct Outcome {
  Ending ending;
  int64_t step;
};

// Collective. It always ends with a committed checkpoint and summary.json and, unless it was interrupted,
// with the adapter folder.
Outcome train(const Platform& platform, const Run& run, const OutputLease& lease);

}  // namespace upcast
