#include "src/checkpoint/checkpoint.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <mutex>

#include "dist/together.h"
#include "src/checkpoint/manifest.h"
#include "src/formats/hdf5.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"

namespace upcast {
namespace {

using Kind = CheckpointChoice::Kind;

class StoredCheckpoint final : public Checkpoint {
 public:
  StoredCheckpoint(fs::path folder, Manifest manifest)
      : folder_(std::move(folder)), manifest_(std::move(manifest)) {}

  const fs::path& folder() const override { return folder_; }
  const CheckpointState& state() const override { return manifest_.state; }
  int ranks() const override { return static_cast<int>(manifest_.files.size()); }
  std::string location() const override { return folder_.string(); }
  const std::vector<TensorInfo>& tensors() const override { return manifest_.tensors; }

 private:
  void read_range(size_t index, int64_t offset, std::span<std::byte> out) const override {
    const TensorInfo& tensor = manifest_.tensors[index];
    const auto width = static_cast<int64_t>(c10::elementSize(tensor.dtype));
    TORCH_CHECK(offset % width == 0 && out.size() % width == 0, "checkpoints are read in whole elements");
    const int64_t first = offset / width;
    const int64_t end = first + std::ssize(out) / width;
    for (const Manifest::Slice& slice : manifest_.slices[index]) {
      const int64_t from = std::max(first, slice.offset);
      const int64_t to = std::min(end, slice.offset + slice.count);
      if (from >= to) continue;
      file(slice.rank)
          .dataset(tensor.name)
          .read(from - slice.offset, tensor.dtype, out.subspan((from - first) * width, (to - from) * width));
    }
  }

  // Files are kept open, so that they stay readable if a running job prunes the checkpoint. Their number is
  // capped, because a checkpoint from a thousand ranks would use up the file descriptors.
  Hdf5File file(int64_t rank) const {
    constexpr size_t kMaxOpen = 64;
    const std::scoped_lock lock(mutex_);
    if (const auto found = open_.find(rank); found != open_.end()) return found->second;
    if (open_.size() == kMaxOpen) open_.clear();
    return open_.emplace(rank, Hdf5File::open(folder_ / rank_file_name(rank))).first->second;
  }

  fs::path folder_;
  Manifest manifest_;
  mutable std::mutex mutex_;
  mutable std::map<int64_t, Hdf5File> open_;
};

void verify_file(const fs::path& path, const Manifest::RankFile& expected) {
  if (const int64_t bytes = File::open(path).size(); bytes != expected.bytes) {
    throw InputError("{} {}: it has {} bytes, not {}", path.string(),
                     bytes < expected.bytes ? "is truncated" : "has grown", bytes, expected.bytes);
  }
  if (hash_file(path) != expected.checksum) throw InputError("{} does not match its checksum", path.string());
}

bool takes_latest(const CheckpointChoice& from) {
  return from.kind == Kind::unset || from.kind == Kind::latest;
}

// The checkpoint folders that `from` may mean, newest first.
std::vector<std::string> candidates(const fs::path& output, const CheckpointChoice& from) {
  if (from.kind == Kind::path) {
    if (fs::exists(from.path / kManifestFile)) return {from.path.string()};
    throw InputError(
        "checkpoint.from: {} is not a checkpoint, as it has no {}. Give latest, best, a step, or a "
        "folder such as OUTPUT/checkpoints/step-00000200",
        from.path.string(), kManifestFile);
  }
  const std::vector<ListedCheckpoint> listed = list_checkpoints(output);
  std::vector<std::string> folders;
  std::vector<int64_t> steps;
  for (const auto& [step, folder] : listed) {
    if (takes_latest(from) || (from.kind == Kind::step && step == from.step)) {
      folders.insert(folders.begin(), folder.string());
    }
    steps.push_back(step);
  }
  if (takes_latest(from) || !folders.empty()) return folders;

  const std::string present = steps.empty() ? "none" : fmt::format("steps {}", fmt::join(steps, ", "));
  if (from.kind == Kind::step) {
    throw InputError("checkpoint.from: {} has no checkpoint of step {}. It has {}", output.string(),
                     from.step, present);
  }
  const std::optional<int64_t> best =
      listed.empty() ? std::nullopt : read_state(listed.back().folder).best_step();
  const auto found = std::ranges::find(listed, best.value_or(-1), &ListedCheckpoint::step);
  if (found != listed.end()) return {found->folder.string()};
  if (best) {
    throw InputError(
        "the best evaluation of {} was at step {}, whose checkpoint is gone. "
        "It has {}: choose one with checkpoint.from",
        output.string(), *best, present);
  }
  throw InputError("checkpoint.from is best, but no checkpoint in {} has an evaluation loss. It has {}",
                   output.string(), present);
}

}  // namespace

std::optional<int64_t> CheckpointState::best_step() const {
  if (!trainer.contains("best_evaluation")) return std::nullopt;
  return trainer["best_evaluation"].at("step").get<int64_t>();
}

std::unique_ptr<Checkpoint> verified_checkpoint(dist::Job& job, const fs::path& folder, std::string& damage) {
  // An intact manifest that cannot be parsed is from a later version. Falling back would undo its progress.
  bool foreign = false;
  try {
    const std::string text = dist::on_rank_zero(job, [&] { return read_manifest_text(folder); });
    foreign = is_intact(text);
    Manifest manifest = parse_manifest(text, folder);
    foreign = false;
    dist::together(job, [&] {
      for (int64_t rank = job.rank(); rank < std::ssize(manifest.files); rank += job.size()) {
        verify_file(folder / rank_file_name(rank), manifest.files[rank]);
      }
      return "";
    });
    return std::make_unique<StoredCheckpoint>(folder, std::move(manifest));
  } catch (const InputError& error) {
    if (foreign) throw;
    damage = error.what();
    return nullptr;
  }
}

std::unique_ptr<Checkpoint> open_checkpoint(dist::Job& job, const fs::path& output,
                                            const CheckpointChoice& from, OnDamage on_damage) {
  const dist::Job::LongWork work(job, "verifying a checkpoint");
  const Json folders =
      Json::parse(dist::on_rank_zero(job, [&] { return Json(candidates(output, from)).dump(); }));
  std::vector<std::string> damages;
  for (const Json& folder : folders) {
    std::string damage;
    if (auto checkpoint = verified_checkpoint(job, folder.get<std::string>(), damage)) {
      for (const std::string& skipped : damages) warn("skipping a damaged checkpoint: {}", skipped);
      if (!damages.empty())
        warn("falling back to step {}, the newest valid checkpoint", checkpoint->state().step);
      return checkpoint;
    }
    if (on_damage == OnDamage::fail || !takes_latest(from)) {
      throw InputError("the checkpoint is damaged: {}. Choose another with checkpoint.from", damage);
    }
    damages.push_back(std::move(damage));
  }
  if (damages.empty()) return nullptr;
  throw InputError(
      "every checkpoint in {} is damaged, and Upcast will not start again over them:\n  {}\n"
      "Restore one, or choose another output",
      output.string(), fmt::join(damages, "\n  "));
}

}  // namespace upcast
