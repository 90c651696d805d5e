// Which trained values a command starts from, and the settings that go with them.
#pragma once

#include "src/peft/peft_tensors.h"
#include "src/run/outputs.h"
#include "src/run/record.h"
#include "src/run/run_folder.h"
#include "src/train/progress.h"

namespace upcast {

// A checkpoint, an adapter folder, or neither. All that eval, merge and export need of it is in memory.
struct ChosenAdapter {
  Config config;  // the command's, with what the checkpoint or the folder has recorded
  std::string location;

  std::unique_ptr<Checkpoint> checkpoint;
  NamedTensors share;  // this rank's share of the checkpoint's parameters
  Progress progress;

  std::optional<StartingTensors> tensors;  // of a folder
  std::string weights_hash;                // of adapter.init_from's file

  std::optional<RunRecord> record;   // of the checkpoint, or of the run that exported the folder
  std::optional<BaseIdentity> base;  // the base that it was trained on, if that is known
  Origin origin;                     // its `recipe` is not set yet
  std::optional<double> eval_loss;
  Asker asker = Asker::user;

  bool exists() const { return checkpoint || tensors; }
};

// All of these are collective.

// For `train`: the checkpoint to resume from, else adapter.init_from, else nothing. Throws InputError if
// starting would overwrite a run that has lost its checkpoints.
ChosenAdapter choose_start(dist::Job& job, const Config& given, const RunFolder& folder);

// For eval, merge and export: the checkpoint or adapter that the user names, else the run's result,
// else adapter.init_from, else the bare base. Throws InputError instead of falling back if a run
// seems to be missing.
ChosenAdapter choose_trained(dist::Job& job, const Config& given, const RunFolder& folder);

// Whether an earlier launch already rolled the run back to this checkpoint.from, so that the newest
// checkpoints descend from it. Such a line of checkpoints is called a branch of the run.
bool is_on_branch(const Config& given, const RunFolder& folder);

}  // namespace upcast
