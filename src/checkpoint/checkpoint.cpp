#include "src/checkpoint/checkpoint.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "dist/together.h"
#include "src/checkpoint/manifest.h"
#include "src/formats/hdf5_files.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"

namespace upcast {
namespace {

using Kind = CheckpointChoice::Kind;

// Every rank needs all of these groups, which are spread over the files of many ranks. So each slice is read
// by the rank that verifies its file, and sent to the others.
constexpr std::array kCommonGroups = {kReferenceValuesGroup, kTokenizerGroup};

int verifier_of(int64_t file, const dist::Job& job) {
  return static_cast<int>(file % job.size());
}

class StoredCheckpoint final : public Checkpoint {
 public:
  StoredCheckpoint(fs::path folder, Manifest manifest)
      : folder_(std::move(folder)),
        manifest_(std::move(manifest)),
        files_([this](size_t rank) { return folder_ / rank_file_name(static_cast<int64_t>(rank)); }) {}

  const fs::path& folder() const override { return folder_; }
  const CheckpointState& state() const override { return manifest_.state; }
  int ranks() const override { return static_cast<int>(manifest_.files.size()); }
  void close_files() const override { files_.close(); }
  std::string location() const override { return folder_.string(); }
  const std::vector<TensorInfo>& tensors() const override { return manifest_.tensors; }

  // Collective.
  void share_common_groups(dist::Job& job) {
    const std::vector<std::string> shares = dist::together(job, [&] {
      std::string share;
      for_each_common_slice([&](size_t index, const Manifest::Slice& slice, int64_t width) {
        if (verifier_of(slice.rank, job) != job.rank()) return;
        std::string bytes(slice.count * width, '\0');
        read_range(index, slice.offset * width, std::as_writable_bytes(std::span(bytes)));
        share += bytes;
      });
      return share;
    });
    std::vector<std::string_view> unread(shares.begin(), shares.end());
    for_each_common_slice([&](size_t index, const Manifest::Slice& slice, int64_t width) {
      std::string_view& share = unread[verifier_of(slice.rank, job)];
      common_[index] += share.substr(0, slice.count * width);
      share.remove_prefix(slice.count * width);
    });
  }

 private:
  // `visit` gets the tensor's index, the slice, and the bytes of an element.
  void for_each_common_slice(
      const std::function<void(size_t, const Manifest::Slice&, int64_t)>& visit) const {
    for (size_t index = 0; index < manifest_.tensors.size(); ++index) {
      const TensorInfo& tensor = manifest_.tensors[index];
      const auto holds = [&](std::string_view group) { return tensor.name.starts_with(group); };
      if (std::ranges::none_of(kCommonGroups, holds)) continue;
      for (const Manifest::Slice& slice : manifest_.slices[index])
        visit(index, slice, static_cast<int64_t>(c10::elementSize(tensor.dtype)));
    }
  }

  void read_range(size_t index, int64_t offset, std::span<std::byte> out) const override {
    if (const auto found = common_.find(index); found != common_.end()) {
      std::memcpy(out.data(), found->second.data() + offset, out.size());
      return;
    }
    const TensorInfo& tensor = manifest_.tensors[index];
    const auto width = static_cast<int64_t>(c10::elementSize(tensor.dtype));
    TORCH_CHECK(offset % width == 0 && out.size() % width == 0, "checkpoints are read in whole elements");
    const int64_t first = offset / width;
    const int64_t end = first + std::ssize(out) / width;
    for (const Manifest::Slice& slice : manifest_.slices[index]) {
      const int64_t from = std::max(first, slice.offset);
      const int64_t to = std::min(end, slice.offset + slice.count);
      if (from >= to) continue;
      files_[slice.rank]
          .dataset(tensor.name)
          .read(from - slice.offset, tensor.dtype, out.subspan((from - first) * width, (to - from) * width));
    }
  }

  fs::path folder_;
  Manifest manifest_;
  Hdf5Files files_;  // one that is open stays readable if a running job prunes the checkpoint
  std::map<size_t, std::string> common_;  // the bytes of kCommonGroups, by tensor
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
      for (int64_t rank = 0; rank < std::ssize(manifest.files); ++rank) {
        if (verifier_of(rank, job) == job.rank())
          verify_file(folder / rank_file_name(rank), manifest.files[rank]);
      }
      return "";
    });
    auto checkpoint = std::make_unique<StoredCheckpoint>(folder, std::move(manifest));
    checkpoint->share_common_groups(job);
    return checkpoint;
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
