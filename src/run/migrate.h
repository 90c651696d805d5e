// Reads what the first release stored: checkpoints of version 1, and outputs and run folders that do not list
// their files. Nothing else knows those formats, and nothing here changes them.
#pragma once

#include "src/run/outputs.h"
#include "src/run/record.h"

namespace upcast {

// What version 1 did not record comes from the run's other files, where they have it. `progress` gains the
// keys that it lacks.
RunRecord migrate_checkpoint(const CheckpointState& state, const fs::path& folder, Json& progress);

// An adapter or a merge without a list of its files, if `folder` is one.
std::optional<Output> migrate_output(const fs::path& folder);

// The tokenizer in such an adapter, which lacks the stop tokens. `has_own_template`: whether the run set
// data.chat_template.
KeptText migrate_tokenizer(const fs::path& adapter, bool has_own_template);

// The files of such a run folder that nobody edits, and that Upcast may therefore replace.
inline constexpr std::array kUnlistedFiles = {"summary.json", "report.html", "trace.json"};

}  // namespace upcast
