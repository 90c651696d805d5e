#include "src/run/migrate.h"

#include <regex>

#include "src/checkpoint/manifest.h"
#include "src/data/tokenizer_entry.h"
#include "src/merge/report.h"

namespace upcast {
namespace {

// Only fp16 has a loss scale, and the summary names the type that the last launch computed in.
Json resolved_compute(const CheckpointState& state, const fs::path& run) {
  if (state.trainer.contains("scaler")) return "fp16";
  if (!fs::exists(run / "summary.json")) return "auto";
  for (const Json& row : read_json(run / "summary.json").value("precision", Json::array())) {
    if (row.value("part", "") == "compute") return row.at("dtype");
  }
  return "auto";
}

// The date of the run's first launch, from its first TensorBoard event. The event's wall time lies at byte
// 13, after the 12-byte record header and one protobuf tag.
std::string first_day(const fs::path& run) {
  constexpr int64_t kTimeOffset = 13;
  const fs::path path = run / "tensorboard/events.out.tfevents.0000000001.upcast";
  double seconds = 0;
  if (!fs::exists(path) || fs::file_size(path) < kTimeOffset + sizeof seconds) return "";
  File::open(path).read(kTimeOffset, std::as_writable_bytes(std::span(&seconds, 1)));
  return local_date(static_cast<std::time_t>(seconds));
}

// Recovers the run's tokenizer from its exported adapter, if there is one. Otherwise the config must name it.
KeptText recover_text(const CheckpointState& state, const fs::path& folder, const fs::path& run) {
  KeptText text;
  if (const Json given = state.settings.value("data.chat_template", Json()); read_output(run / "adapter")) {
    text = migrate_tokenizer(run / "adapter", given.is_string());
    // The first release's `export` wrote whichever template its command named, which may not be the trained
    // one. So prefer the configured file, if it has not been modified since the checkpoint.
    const fs::path file = given.is_string() ? given.get<std::string>() : "";
    if (text.tokenizer && fs::exists(file) &&
        fs::last_write_time(file) <= fs::last_write_time(folder / kManifestFile))
      text.new_template = file;
  }
  text.date = first_day(run);
  return text;
}

}  // namespace

RunRecord migrate_checkpoint(const CheckpointState& state, const fs::path& folder, Json& progress) {
  const fs::path run = folder.parent_path().parent_path();
  RunRecord record{
      .settings = state.settings,
      .fingerprints = state.fingerprints,
      .base = {.sampled = state.fingerprints.at("model.path")},
      .first_reading = true,
      .vocabulary = {progress.at("vocabulary_rows"), progress.at("fresh_rows").get<std::vector<int64_t>>()},
      .text = recover_text(state, folder, run)};
  record.fingerprints.erase("model.path");
  if (record.settings.at("precision.compute") == "auto")
    record.settings["precision.compute"] = resolved_compute(state, run);
  // Version 1 derived the position in the data from the step alone. 0 examples means the data's present size.
  progress.update(
      {{"adapter", ""},
       {"examples", 0},
       {"plan_start", {{"step", 0}, {"epoch", 0}, {"offset", 0}, {"shuffle", false}, {"seed", 0}}},
       {"diverged", false},
       {"scored_on", ""}});
  return record;
}

std::optional<Output> migrate_output(const fs::path& folder) {
  if (fs::is_regular_file(folder / kMergeReportFile)) {
    const Json report = read_json(folder / kMergeReportFile, int64_t{1} << 30);
    Output merge{folder, OutputKind::merge};
    if (report.value("step", Json()).is_number_integer()) merge.origin.step = report["step"].get<int64_t>();
    return merge;
  }
  if (!fs::is_regular_file(folder / kOutputMarker) || !fs::exists(folder / "adapter_config.json"))
    return std::nullopt;

  // The card names the step. If that has been rewritten, the run's summary does.
  Output adapter{folder, OutputKind::adapter};
  const std::string card =
      fs::exists(folder / "README.md") ? read_file(folder / "README.md", int64_t{1} << 26) : "";
  const fs::path summary = folder.parent_path() / "summary.json";
  if (std::smatch row; std::regex_search(card, row, std::regex(R"(\| steps \| `(\d{1,18})` \|)"))) {
    adapter.origin.step = std::stoll(row[1]);
  } else if (folder.filename() == "adapter" && fs::exists(summary)) {
    adapter.origin.step = read_json(summary).value("steps", int64_t{0});
  }
  return adapter;
}

KeptText migrate_tokenizer(const fs::path& adapter, bool has_own_template) {
  Files files = read_tokenizer_files(adapter);
  if (files.empty()) return {};
  KeptText text{.rewrite = true};
  if (has_own_template && files.contains("chat_template.jinja"))
    text.new_template = adapter / "chat_template.jinja";
  text.tokenizer = std::move(files);
  return text;
}

}  // namespace upcast
