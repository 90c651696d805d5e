#include "src/run/record.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "src/model/readout/score.h"
#include "src/run/migrate.h"

namespace upcast {

RunRecord read_record(const Checkpoint& checkpoint, Json& progress) {
  const CheckpointState& state = checkpoint.state();
  progress = state.trainer;
  if (state.format_version == 1) return migrate_checkpoint(state, checkpoint.folder(), progress);

  Files tokenizer;
  for (const auto& [name, bytes] : checkpoint.read_group(kTokenizerGroup))
    tokenizer[name].assign(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  const Json& resolved = state.resolved;
  Vocabulary vocabulary{resolved.at("vocabulary_rows"),
                        resolved.at("fresh_rows").get<std::vector<int64_t>>()};
  if (resolved.contains("score")) vocabulary.score = score_from_json(resolved["score"]);
  return {.settings = state.settings,
          .fingerprints = state.fingerprints,
          .base = BaseIdentity::from_json(resolved.at("base")),
          .snapshot = resolved.at("snapshot"),
          .first_reading = resolved.at("first_reading"),
          .vocabulary = std::move(vocabulary),
          .text = {.tokenizer = std::move(tokenizer), .date = resolved.at("date")}};
}

CheckpointState record_state(const RunRecord& record) {
  CheckpointState state{.settings = record.settings,
                        .fingerprints = record.fingerprints,
                        .resolved = {{"base", record.base.json()},
                                     {"snapshot", record.snapshot},
                                     {"first_reading", record.first_reading},
                                     {"date", record.text.date},
                                     {"vocabulary_rows", record.vocabulary.rows},
                                     {"fresh_rows", record.vocabulary.fresh}}};
  if (record.vocabulary.score) state.resolved["score"] = score_json(*record.vocabulary.score);
  return state;
}

std::vector<SavedTensor> record_tensors(const RunRecord& record) {
  std::vector<SavedTensor> tensors;
  for (const auto& [name, contents] : record.text.tokenizer.value()) {
    const at::Tensor bytes = at::empty({std::ssize(contents)}, at::kByte);
    std::ranges::copy(std::as_bytes(std::span(contents)), tensor_bytes(bytes).begin());
    tensors.push_back({std::string(kTokenizerGroup) + name, bytes});
  }
  return tensors;
}

}  // namespace upcast
