// A run's folder, apart from its checkpoints and outputs: what it says of the run, and the files that Upcast
// writes there. Only read_run_folder is collective; the rest is for rank 0.
#pragma once

#include "dist/job.h"
#include "src/config/config.h"
#include "src/support/files.h"
#include "src/support/json.h"

namespace upcast {

inline constexpr const char* kConfigFile = "config.yaml";
inline constexpr const char* kSummaryFile = "summary.json";
inline constexpr const char* kReportFile = "report.html";
inline constexpr const char* kTraceFile = "trace.json";

// Upcast's bookkeeping for the run: which files it wrote, where the outputs are, and its last rollback.
fs::path notes_folder(const fs::path& output);
fs::path saved_base_folder(const fs::path& output);

struct RunFolder {
  bool has_started = false;                 // whether `train` has ever got as far as writing there
  bool has_trained = false;                 // whether it has made an update
  std::optional<int64_t> newest_step;       // of its checkpoints
  Json settings;                            // result_settings() of its config.yaml; null without one
  bool config_is_as_written = false;        // config.yaml is unedited, so `train` accepted those settings
  RunResult result = RunResult::automatic;  // checkpoint.result in config.yaml
  bool result_is_best = false;
  bool merges = false;  // merge.after_training in config.yaml
  Json summary;         // null without one
  std::string branch;   // the checkpoint.from that its newest checkpoints descend from; may be empty
};

RunFolder look_at_run_folder(const fs::path& output);
// Collective: the same, as rank 0 sees it.
RunFolder read_run_folder(dist::Job& job, const fs::path& output);

// The files and folders that `train` may write, besides checkpoints.
std::vector<fs::path> written_by_training(const Config& config);
// Throws InputError if a folder that holds no run yet has a file by one of the names that a run writes.
void require_room_for_run(const fs::path& output);

// These replace or remove only what Upcast wrote and nobody has changed. Any other file is set aside.
void write_own_file(const fs::path& output, const std::string& name, std::string_view text);
void remove_own_file(const fs::path& output, const std::string& name);

// The name of a rollback, for RunFolder::branch: checkpoint.from, and whether it came from the command line
// or a config file. Empty if that is unset or `latest`.
std::string branch_name(const Config& config);
bool is_own_checkpoint(const fs::path& output, const fs::path& checkpoint);

// Rolls the run back to `checkpoint`, of step `step`. Checkpoints that do not lead up to it are set
// aside, each with a copy of the metrics, and the metrics are truncated. If it is interrupted, calling
// it again finishes it.
void go_back_to(const fs::path& output, const fs::path& checkpoint, int64_t step, const std::string& branch);

}  // namespace upcast
