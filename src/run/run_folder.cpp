#include "src/run/run_folder.h"

#include <algorithm>
#include <ranges>

#include "dist/together.h"
#include "src/checkpoint/manifest.h"
#include "src/config/settings.h"
#include "src/report/journal.h"
#include "src/report/metrics_file.h"
#include "src/run/migrate.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"
#include "src/train/progress.h"

namespace upcast {
namespace {

constexpr std::array kRunFiles = {kConfigFile,  kMetricsFileName, kSamplesFileName,
                                  kSummaryFile, kReportFile,      kTraceFile};

constexpr std::string_view kInJobFile = "file ";

fs::path written_folder(const fs::path& output) {
  return notes_folder(output) / "written";
}

fs::path branch_file(const fs::path& output) {
  return notes_folder(output) / "branch";
}

std::string read_branch(const fs::path& output) {
  std::string branch;
  std::getline(std::ifstream(branch_file(output)), branch);
  return branch;
}

// A receipt is an empty file whose name records that Upcast wrote the file `name` with this hash. It is
// created before that file is written, so a kill cannot make Upcast's own file look like the user's.
fs::path receipt(const fs::path& output, const std::string& name, const std::string& hash) {
  return written_folder(output) / fmt::format("{}.{}", name, hash);
}

bool is_as_written(const fs::path& output, const std::string& name) {
  return fs::is_regular_file(output / name) && fs::exists(receipt(output, name, hash_file(output / name)));
}

void start_receipts(const fs::path& output) {
  if (fs::exists(written_folder(output))) return;
  make_folders(written_folder(output));
  if (!has_run_config(output)) return;
  for (const char* name : kUnlistedFiles) {
    if (fs::is_regular_file(output / name)) write_file(receipt(output, name, hash_file(output / name)), "");
  }
}

void make_room(const fs::path& output, const std::string& name) {
  if (!fs::exists(fs::symlink_status(output / name)) || is_as_written(output, name)) return;
  info("{} may hold changes of yours, so it is kept as {}", (output / name).string(),
       set_aside(output / name, "kept").filename().string());
}

void remove_receipts(const fs::path& output, const std::string& name, const fs::path& except) {
  for (const auto& entry : fs::directory_iterator(written_folder(output))) {
    if (entry.path().stem() == name && entry.path() != except) fs::remove(entry.path());
  }
}

}  // namespace

static void to_json(Json& json, const RunFolder& folder) {
  json = Json::array({folder.has_started, folder.has_trained, folder.newest_step.value_or(-1),
                      folder.settings, folder.config_is_as_written, folder.result, folder.result_is_best,
                      folder.merges, folder.summary, folder.branch});
}

static void from_json(const Json& json, RunFolder& folder) {
  const std::optional<int64_t> step = json[2] < 0 ? std::nullopt : std::optional(json[2].get<int64_t>());
  folder = {json[0], json[1], step, json[3], json[4], json[5], json[6], json[7], json[8], json[9]};
}

fs::path notes_folder(const fs::path& output) {
  return output / ".record";
}

fs::path saved_base_folder(const fs::path& output) {
  return output / "base";
}

RunFolder look_at_run_folder(const fs::path& output) {
  RunFolder folder;
  if (const auto listed = list_checkpoints(output); !listed.empty()) folder.newest_step = listed.back().step;
  const bool has_config = has_run_config(output);
  folder.has_started = has_config || folder.newest_step || fs::exists(written_folder(output));
  folder.has_trained = folder.newest_step.has_value();
  if (folder.has_started && !folder.has_trained)
    for_each_metric(output / kMetricsFileName,
                    [&](const Json& record) { folder.has_trained |= record.contains("loss"); });
  if (has_config) {
    const Config config = load_config(output.string(), {});
    folder.settings = result_settings(config);
    folder.config_is_as_written = is_as_written(output, kConfigFile);
    folder.result = config.checkpoint.result;
    folder.result_is_best = result_is_best(config);
    folder.merges = config.merge.after_training;
  }
  if (folder.has_started) {
    // A training job may remove it at any moment, and one that is not JSON is not Upcast's.
    const Json summary =
        Json::parse(std::ifstream(output / kSummaryFile), nullptr, /*allow_exceptions=*/false);
    if (summary.is_object()) folder.summary = summary;
  }
  folder.branch = read_branch(output);
  return folder;
}

RunFolder read_run_folder(dist::Job& job, const fs::path& output) {
  return Json::parse(dist::on_rank_zero(job, [&] { return Json(look_at_run_folder(output)).dump(); }))
      .get<RunFolder>();
}

std::vector<fs::path> written_by_training(const Config& config) {
  std::vector<fs::path> paths = {
      saved_base_folder(config.output), config.output / "adapter", config.output / "merged",
      config.export_adapter.output,     config.merge.output,       branch_file(config.output)};
  for (const char* name : kRunFiles) paths.push_back(config.output / name);
  return paths;
}

void require_room_for_run(const fs::path& output) {
  for (const char* name : kRunFiles) {
    if (!fs::exists(fs::symlink_status(output / name))) continue;
    throw InputError(
        "output: a run would write {}, which already exists. Upcast did not write it, so it is left alone. "
        "Rename it, or choose another output, such as {}",
        (output / name).string(), (output / "run").string());
  }
}

void write_own_file(const fs::path& output, const std::string& name, std::string_view text) {
  start_receipts(output);
  const std::string hash = hash_hex(text);
  const bool is_there = fs::is_regular_file(output / name) && hash_file(output / name) == hash;
  const fs::path vouching = receipt(output, name, hash);
  if (!is_there) make_room(output, name);
  if (!fs::exists(vouching)) write_file(vouching, "");
  if (!is_there) write_file_atomically(output / name, text);
  remove_receipts(output, name, vouching);
}

void remove_own_file(const fs::path& output, const std::string& name) {
  start_receipts(output);
  make_room(output, name);
  fs::remove(output / name);
  remove_receipts(output, name, {});
}

std::string branch_name(const Config& config) {
  if (const auto kind = config.checkpoint.from.kind;
      kind == CheckpointChoice::Kind::unset || kind == CheckpointChoice::Kind::latest)
    return "";
  return fmt::format("{}{}", config.on_command_line("checkpoint.from") ? "command " : kInJobFile,
                     command_settings(config).at("checkpoint.from").dump());
}

bool is_own_checkpoint(const fs::path& output, const fs::path& checkpoint) {
  return std::ranges::any_of(list_checkpoints(output), [&](const ListedCheckpoint& listed) {
    return real_path(listed.folder) == real_path(checkpoint);
  });
}

void go_back_to(const fs::path& output, const fs::path& checkpoint, int64_t step, const std::string& branch) {
  constexpr std::array kHistories = {kMetricsFileName, kSamplesFileName, kJournalFile};
  const bool is_own = is_own_checkpoint(output, checkpoint);
  const std::vector<ListedCheckpoint> listed = list_checkpoints(output);
  for (const auto& [later, folder] : std::views::reverse(listed)) {
    if (is_own && later <= step) break;
    const fs::path place = set_checkpoint_aside(folder);
    for (const char* name : kHistories) {
      const fs::path copy = place / fs::path(name).filename();
      if (fs::exists(output / name) && !fs::exists(copy)) copy_contents(output / name, copy);
    }
    info("The run goes back to step {}, so the checkpoint of step {} is now in {}", step, later,
         place.string());
  }
  if (!is_own) {
    // The checkpoint was set aside or belongs to another run, so take the metrics that go with it.
    const fs::path run = real_path(checkpoint).parent_path().parent_path();
    const bool in_run =
        run != real_path(output) && is_own_checkpoint(run, checkpoint) && fs::exists(run / kMetricsFileName);
    for (const char* name : kHistories) {
      const fs::path history = in_run ? run / name : checkpoint / fs::path(name).filename();
      if (listed.empty() && fs::exists(output / name)) set_aside(output / name, "kept");
      if (fs::exists(history) || fs::exists(output / name))
        write_file_atomically(output / name, fs::exists(history) ? read_file(history, int64_t{1} << 34) : "");
    }
  }
  const MetricsFile cut_back(output / kMetricsFileName, step);
  if (fs::exists(output / kSamplesFileName)) MetricsFile(output / kSamplesFileName, step);

  make_folders(notes_folder(output));
  if (!branch.empty()) {
    write_file_atomically(branch_file(output), branch + "\n");
  } else if (!read_branch(output).starts_with(kInJobFile)) {
    // Forget a rollback from the command line. One from a config file is kept, as that may be launched again.
    fs::remove(branch_file(output));
  }
}

}  // namespace upcast
