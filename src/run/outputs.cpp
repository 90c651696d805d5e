#include "src/run/outputs.h"

#include <algorithm>
#include <fstream>
#include <set>

#include "src/checkpoint/manifest.h"
#include "src/run/migrate.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"

namespace upcast {
namespace {

constexpr int kMarkerVersion = 1;

const char* name_of(OutputKind kind) {
  return kind == OutputKind::adapter ? "adapter" : "merge";
}

std::string contents_of(OutputKind kind, const Origin& origin) {
  if (origin.step) return fmt::format("the {} of step {}", name_of(kind), *origin.step);
  return kind == OutputKind::adapter ? "an adapter from adapter.init_from" : "a merge of adapter.init_from";
}

// Whatever is not a plain file has an empty hash, and so matches nothing that Upcast wrote.
Fingerprints files_in(const fs::path& folder) {
  Fingerprints files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder).string();
    const fs::file_status status = entry.symlink_status();
    if (name == kOutputMarker || (fs::is_directory(status) && !fs::is_empty(entry))) continue;
    files[name] = fs::is_regular_file(status) ? hash_file(entry.path()) : "";
  }
  return files;
}

// Holds the path of each output that was written elsewhere than the run's default folders. Each has its own
// file, so that concurrent commands do not write the same one.
fs::path links_folder(const fs::path& run) {
  return notes_folder(run) / "outputs";
}

std::string link_name(const fs::path& folder, const Origin& origin) {
  return Hasher().add(real_path(folder).string()).add(origin.values).hex();
}

// Whether `folder` is OUTPUT/adapter, OUTPUT/merged, or one of those set aside. They move with the run.
bool lies_in(const fs::path& run, const fs::path& folder) {
  const fs::path real = real_path(folder);
  return std::ranges::any_of(std::array{"adapter", "merged"}, [&](const char* name) {
    const std::string own = real_path(run / name).string();
    return real == own || real.string().starts_with(own + "-step-") ||
           real.string().starts_with(own + "-start");
  });
}

bool belongs_to(const fs::path& run, const Output& output) {
  return lies_in(run, output.folder) ||
         fs::exists(links_folder(run) / link_name(output.folder, output.origin));
}

bool is_vacant(const fs::path& folder) {
  return !fs::exists(folder) || (fs::is_directory(folder) && fs::is_empty(folder));
}

std::string step_label(const Origin& origin) {
  return origin.step ? fmt::format("step-{:08}", *origin.step) : "start";
}

// Whether deleting the folder loses nothing: it is unmodified, and is either a merge, which can be made
// again, or an adapter of which an identical copy was already set aside.
bool is_expendable(const Output& old) {
  if (!old.is_untouched()) return false;
  if (old.kind == OutputKind::merge) return true;
  const std::optional<Output> kept = read_output(old.folder.string() + "-" + step_label(old.origin));
  return kept && kept->files == old.files && kept->is_untouched();
}

}  // namespace

bool Origin::same_training(const Origin& other) const {
  return step == other.step && (values == other.values || (step && (values.empty() || other.values.empty())));
}

bool Output::is_untouched() const {
  return files && files_in(folder) == *files;
}

bool Output::is_whole() const {
  return std::ranges::all_of(files.value_or(Fingerprints()), [&](const auto& file) {
    const fs::path path = folder / file.first;
    if (path.filename() == "README.md") return true;
    return fs::is_regular_file(path) && hash_file(path) == file.second;
  });
}

std::optional<Output> read_output(const fs::path& folder) {
  if (std::error_code ignored; !fs::is_directory(folder, ignored)) return std::nullopt;
  try {
    if (!fs::is_regular_file(folder / kOutputMarker)) return migrate_output(folder);
    const Json marker =
        Json::parse(std::ifstream(folder / kOutputMarker), nullptr, /*allow_exceptions=*/false);
    if (!marker.is_object()) return migrate_output(folder);
    const Json& step = marker.at("step");
    return Output{folder,
                  marker.at("kind") == name_of(OutputKind::merge) ? OutputKind::merge : OutputKind::adapter,
                  Origin{step.is_null() ? std::nullopt : std::optional(step.get<int64_t>()),
                         marker.at("values"), marker.at("recipe"), marker.at("date")},
                  marker.at("files").get<Fingerprints>()};
  } catch (const Json::exception&) {
    return std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;  // what cannot be read as Upcast's is treated as the user's
  }
}

std::vector<Output> outputs_of(const fs::path& run) {
  std::set<fs::path> folders;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(run, absent)) {
    if (!entry.path().filename().string().starts_with('.')) folders.insert(entry.path());
  }
  for (const auto& entry : fs::directory_iterator(links_folder(run), absent)) {
    const fs::path folder = (real_path(run) / read_file(entry.path(), 1 << 16)).lexically_normal();
    if (!lies_in(run, folder)) folders.insert(folder);
  }
  std::vector<Output> outputs;
  for (const fs::path& folder : folders) {
    std::optional<Output> output = read_output(folder);
    if (output && belongs_to(run, *output)) outputs.push_back(std::move(*output));
  }
  return outputs;
}

std::optional<Output> adapter_in_place_of_checkpoints(const fs::path& run, const RunFolder& folder,
                                                      bool wants_best) {
  const int64_t ended_at =
      folder.summary.is_object() ? folder.summary.value(wants_best ? "best_step" : "steps", int64_t{-1}) : -1;
  if (folder.newest_step && (ended_at < 0 || fs::exists(checkpoint_folder(run, ended_at))))
    return std::nullopt;
  // In the order of their names, OUTPUT/adapter comes before those that were kept beside it.
  for (Output& output : outputs_of(run)) {
    if (output.kind != OutputKind::adapter || !output.origin.step) continue;
    if (output.origin.step == ended_at || (!folder.newest_step && output.folder == run / "adapter"))
      return output;
  }
  return std::nullopt;
}

std::optional<Origin> result_of(const fs::path& run) {
  const RunFolder folder = look_at_run_folder(run);
  const bool wants_best = folder.result_is_best;
  if (const auto adapter = adapter_in_place_of_checkpoints(run, folder, wants_best)) return adapter->origin;
  const std::vector<ListedCheckpoint> listed = list_checkpoints(run);
  if (listed.empty()) return std::nullopt;
  Origin origin{listed.back().step};
  try {
    const CheckpointState newest = read_state(listed.back().folder);
    if (wants_best) origin.step = newest.best_step().value_or(newest.step);
    origin.values = read_state(checkpoint_folder(run, *origin.step)).trainer.value("adapter", "");
  } catch (const InputError&) {
    origin.values.clear();  // it is damaged, or was pruned just now: only its step is known
  }
  return origin;
}

bool is_stale(const Output& output, const std::optional<Origin>& result) {
  const bool was_kept =
      output.folder.filename().string().find("-" + step_label(output.origin)) != std::string::npos;
  return result && output.origin.step && !output.origin.same_training(*result) && !was_kept;
}

std::string describe(const Output& output, const std::optional<Origin>& result) {
  std::string contents = contents_of(output.kind, output.origin);
  if (!result || !output.origin.step) return contents;
  if (output.origin.same_training(*result)) return contents + ", the run's result";
  return fmt::format("{}{}, {}the run's result is step {}", contents,
                     output.origin.step == result->step ? " on an abandoned branch" : "",
                     is_stale(output, result) ? "which is stale: " : "kept when it was replaced; ",
                     *result->step);
}

void check_destination(const OutputRequest& request) {
  const char* key = request.kind == OutputKind::merge ? "merge.output" : "export.output";
  if (is_vacant(request.folder)) return;
  const std::optional<Output> old = read_output(request.folder);
  if (!old || old->kind != request.kind) {
    throw InputError(
        "{}: {} already exists and {}, so it is left alone{}. Move it away, or choose another folder", key,
        request.folder.string(),
        request.kind == OutputKind::merge ? "is not the result of a merge" : "Upcast did not write it",
        request.kind == OutputKind::merge ? ", whatever merge.overwrite says" : "");
  }
  // Check this before training starts, rather than fail when it is done.
  if (request.kind == OutputKind::merge && request.asker == Asker::training && !request.overwrite &&
      !belongs_to(request.run, *old)) {
    throw InputError(
        "merge.output: {} holds a merge of another run. "
        "Set merge.overwrite=true to replace it, or choose another folder",
        request.folder.string());
  }
}

OutputWriter::OutputWriter(OutputRequest request, Origin origin, const std::function<void()>& waiting)
    : request_(std::move(request)),
      origin_(std::move(origin)),
      lease_(request_.folder, waiting),
      is_needed_(decide()) {}

bool OutputWriter::decide() const {
  check_destination(request_);
  const auto& [run, folder, kind, asker, overwrite] = request_;
  const std::optional<Output> old = read_output(folder);
  if (!old) return true;
  const std::string held = contents_of(kind, old->origin);

  const bool same_training = old->origin.same_training(origin_);
  // A merge of an adapter from elsewhere is no run's result, and is replaced only on request.
  const bool is_repeated =
      old->origin.recipe == origin_.recipe && (origin_.step || kind == OutputKind::adapter);
  if (same_training && is_repeated && asker != Asker::training && !old->is_whole()) return true;
  if (same_training && (asker == Asker::training || (is_repeated && !overwrite))) {
    const bool otherwise =
        kind == OutputKind::merge && !old->origin.recipe.empty() && old->origin.recipe != origin_.recipe;
    info("{} already holds {}{}", folder.string(), held,
         otherwise ? ", made with other settings. `upcast merge` with merge.overwrite=true replaces it" : "");
    return false;
  }

  const bool is_own = belongs_to(run, *old);
  const std::optional<Origin> result = result_of(run);
  const bool is_result = is_own && result && old->origin.same_training(*result);
  if (is_result && asker == Asker::command && !origin_.same_training(*result)) {
    info("Training has gone on, and {} now holds {}, so it stays", folder.string(), held);
    return false;
  }
  const bool is_outdated = is_own && result && !is_result;
  if (kind == OutputKind::merge && !overwrite && !is_outdated) {
    throw InputError(
        "merge.output: {} holds {}{}. Set merge.overwrite=true to replace it, or choose another folder",
        folder.string(), held,
        same_training && old->origin.recipe != origin_.recipe ? ", made with other settings"
        : is_own                                              ? ""
                                                              : " of another run");
  }
  return true;
}

const fs::path& OutputWriter::draft() {
  return draft_.emplace(request_.folder).path();
}

void OutputWriter::commit() {
  const fs::path& folder = request_.folder;
  write_file(draft_.value().path() / kOutputMarker,
             json_text({{"format_version", kMarkerVersion},
                        {"kind", name_of(request_.kind)},
                        {"step", origin_.step ? Json(*origin_.step) : Json()},
                        {"values", origin_.values},
                        {"recipe", origin_.recipe},
                        {"date", origin_.date},
                        {"files", files_in(draft_->path())}}));
  if (!lies_in(request_.run, folder) && can_write_in(request_.run)) {
    const fs::path real = real_path(folder);
    make_folders(links_folder(request_.run));
    write_file(
        links_folder(request_.run) / link_name(folder, origin_),
        (is_within(real, request_.run) ? real.lexically_relative(real_path(request_.run)) : real).string());
  }

  check_destination(request_);
  if (const std::optional<Output> old = read_output(real_path(folder)); old && !is_expendable(*old)) {
    info("{} held {}, which is kept in {}", folder.string(), contents_of(old->kind, old->origin),
         set_aside(old->folder, step_label(old->origin)).string());
  }
  draft_->commit();
}

}  // namespace upcast
