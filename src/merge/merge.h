// Writes base + adapter as a Hugging Face folder, one unit at a time.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "dist/job.h"
#include "kernels/kernels.h"
#include "src/base/weight_edit.h"
#include "src/merge/report.h"

namespace upcast {

struct MergeOptions {
  MergeConfig settings;
  uint64_t seed = 0;
  std::optional<int64_t> step;  // for the report
  Files tokenizer;              // with the generation config. Empty: the source's files
  // The keys of that generation config which the user has set. They reach config.json even if the source's
  // generation config has the same values.
  std::set<std::string> chosen_tokens;
  // Collective, and called between units: it may throw, to stop the merge. May be empty.
  std::function<void()> check_stop;
};

// Collective. Ranks read their parts of each unit and gather it; rank 0 widens, adds, rounds and writes, so
// the bytes do not depend on the number of ranks. Every rank passes edits for the same weights. A table grows
// to the last row that its slices declare. `folder` must exist, and gets every file but the report, which is
// complete on rank 0 only. On return every rank may open the folder.
MergeReport merge_model(dist::Job& job, at::Device device, const kernels::Kernels& kernels,
                        const BaseLayout& trained, const ModelEdits& edits, const MergeOptions& options,
                        const fs::path& folder);

// Throws InputError if merge_model would refuse these settings. It reads no weight.
void check_merge(const BaseLayout& trained, const ModelEdits& edits, const MergeOptions& options);

}  // namespace upcast
