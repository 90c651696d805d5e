// Reads what the first release stored: checkpoints of version 1, and outputs and run folders that do not list
// their files. Nothing else knows those formats, and nothing here changes them.
#pragma once

#include "src/run/outputs.h"
#include "src/run/record.h"

namespace upcast {

// Builds the RunRecord of a version 1 checkpoint. What that format did not record is recovered from the run's
// other files where possible. Adds the missing keys to `progress`.
RunRecord migrate_checkpoint(const CheckpointState& state, const fs::path& folder, Json& progress);

// Reads an adapter or merged model from the first release, which lists no files. Nothing if
// `folder` is not one.
std::optional<Output> migrate_output(const fs::path& folder);

// The tokenizer in an adapter from the first release, marked for rebuilding because it lacks the stop tokens.
// `has_own_template` is whether the run set data.chat_template.
KeptText migrate_tokenizer(const fs::path& adapter, bool has_own_template);

// In a run folder from the first release, the generated files that Upcast may replace without keeping a copy.
inline constexpr std::array kUnlistedFiles = {"summary.json", "report.html", "trace.json"};

}  // namespace upcast
