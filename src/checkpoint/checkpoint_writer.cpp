#include "src/checkpoint/checkpoint_writer.h"

#include <algorithm>
#include <future>

#include "dist/together.h"
#include "kernels/arithmetic.h"
#include "src/checkpoint/manifest.h"
#include "src/formats/hdf5.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"

namespace upcast {
namespace {

constexpr int64_t kBlock = 256;  // elements that share a scale in 8-bit moments

int64_t blocks_in(int64_t elements) {
  return kernels::divide_up(elements, kBlock);
}

// A host copy of one slice.
struct Piece {
  size_t tensor = 0;  // in the manifest
  int64_t offset = 0;
  at::Tensor data;
};

struct Snapshot {
  std::vector<TensorInfo> tensors;
  std::vector<Piece> pieces;
  std::string replica_hash;
};

// Copies this rank's slices to the host. The replicated tensors are concatenated in blocks of kBlock
// elements, and each rank takes an equal contiguous range. A file then holds few datasets however
// many ranks there are.
Snapshot take_snapshot(std::vector<SavedTensor> tensors, int64_t rank, int64_t ranks) {
  std::ranges::sort(tensors, {}, &SavedTensor::name);
  int64_t total = 0;
  for (const SavedTensor& tensor : tensors) total += tensor.part ? 0 : blocks_in(tensor.data.numel());
  const int64_t own_first = total * rank / ranks;
  const int64_t own_end = total * (rank + 1) / ranks;

  Snapshot snapshot;
  Hasher hasher;
  int64_t block = 0;
  for (const auto& [name, data, part] : tensors) {
    snapshot.tensors.push_back({name, data.scalar_type(), part ? part->shape : data.sizes().vec()});
    hasher.add(name).add(snapshot.tensors.back().bytes());
    const at::Tensor host = data.cpu().contiguous().view(-1);
    int64_t first = 0;
    int64_t end = host.numel();
    if (!part) {
      if (ranks > 1) hasher.add_bytes(tensor_bytes(host));
      first = std::max<int64_t>(0, (own_first - block) * kBlock);
      end = std::min(end, (own_end - block) * kBlock);
      block += blocks_in(host.numel());
    }
    if (first >= end) continue;
    snapshot.pieces.push_back(
        {snapshot.tensors.size() - 1, part ? part->first : first, host.slice(0, first, end).clone()});
  }
  snapshot.replica_hash = hasher.hex();
  return snapshot;
}

// Returns the file's size, checksum and slices, as JSON for the manifest. The file is built in memory, so
// that a full disk fails a plain write instead of an HDF5 call, and the checksum does not depend on the disk.
std::string write_rank_file(const fs::path& path, Snapshot& snapshot) {
  Json slices = Json::array();
  std::string image;
  {
    Hdf5File file = Hdf5File::in_memory();
    for (Piece& piece : snapshot.pieces) {
      const TensorInfo& tensor = snapshot.tensors[piece.tensor];
      Hdf5Dataset dataset = file.create_dataset(tensor.name, tensor.dtype, piece.data.numel());
      dataset.write(0, tensor_bytes(piece.data));
      dataset.set_attribute("global_shape", tensor.shape);
      dataset.set_attribute("offset", std::vector{piece.offset});
      slices.push_back({piece.tensor, piece.offset, piece.data.numel()});
      piece.data.reset();
    }
    image = file.image();
  }
  write_file(path, image);
  return Json{{"bytes", image.size()}, {"checksum", hash_hex(image)}, {"slices", slices}}.dump();
}

void add_rank_files(Manifest& manifest, const std::vector<std::string>& reports) {
  manifest.slices.resize(manifest.tensors.size());
  for (int64_t rank = 0; rank < std::ssize(reports); ++rank) {
    const Json report = Json::parse(reports[rank]);
    manifest.files.push_back({report["bytes"].get<int64_t>(), report["checksum"].get<std::string>()});
    for (const Json& slice : report["slices"]) {
      manifest.slices[slice[0].get<size_t>()].push_back(
          {rank, slice[1].get<int64_t>(), slice[2].get<int64_t>()});
    }
  }
  for (auto& slices : manifest.slices) std::ranges::sort(slices, {}, &Manifest::Slice::offset);
}

// Sets a checkpoint aside if someone has put a file of their own in it. True if so.
bool spare_if_added_to(const fs::path& checkpoint) {
  std::error_code absent;
  const bool added_to =
      std::ranges::any_of(fs::directory_iterator(checkpoint, absent), [](const auto& entry) {
        const std::string name = entry.path().filename().string();
        return name != kManifestFile && !(name.starts_with("rank-") && name.ends_with(".h5"));
      });
  if (added_to) {
    info("{} holds a file that Upcast did not write, so it is kept in {}", checkpoint.string(),
         set_checkpoint_aside(checkpoint).string());
  }
  return added_to;
}

// Under the plan that it was saved with, or else under the present one.
bool ends_stable_phase(const fs::path& checkpoint, int64_t step, const CheckpointState& newest) {
  const auto says_so = [&](const CheckpointState& state) {
    return state.resolved.contains(kStableStepKey) && state.resolved[kStableStepKey] == step;
  };
  try {
    return says_so(newest) || says_so(read_state(checkpoint));
  } catch (const InputError&) {
    return false;  // it is damaged, and no run could go on from it
  }
}

void prune(const fs::path& output, int64_t keep, const CheckpointState& newest) {
  const std::optional<int64_t> best = newest.best_step();
  const std::vector<ListedCheckpoint> listed = list_checkpoints(output);
  if (std::ssize(listed) <= keep) return;
  for (const auto& [step, folder] : std::span(listed).first(listed.size() - keep)) {
    if (step == best || ends_stable_phase(folder, step, newest) || spare_if_added_to(folder)) continue;
    // Rename it before deleting it, so that a kill cannot leave half a checkpoint under a valid name.
    std::error_code error;
    const fs::path hidden = folder.parent_path() / fmt::format(".step-{}.pruned-{}", step, unique_token());
    fs::rename(folder, hidden, error);
    if (!error) fs::remove_all(hidden, error);
    if (error) warn("cannot remove the old checkpoint {}: {}", folder.string(), error.message());
  }
}

}  // namespace

struct CheckpointWriter::State {
  dist::Job& job;
  const OutputLease& lease;
  std::optional<int64_t> keep;

  enum class Phase { idle, writing, committing } phase = Phase::idle;
  Manifest manifest;
  std::unique_ptr<DraftFolder> draft;  // on rank 0
  std::string result;                  // of this rank's part of the phase; empty until it is done
  std::future<std::string> task;       // last, so that it is joined before what it uses is destroyed

  void begin(Phase next, std::function<std::string()> work) {
    phase = next;
    result.clear();
    task = std::async(std::launch::async, std::move(work));
  }

  std::string commit(const std::vector<std::string>& reports) {
    if (!draft) return "nothing to do";
    add_rank_files(manifest, reports);
    const std::string text = manifest_text(manifest);
    parse_manifest(text, draft->path());  // check that it parses before it replaces anything
    write_file(draft->path() / kManifestFile, text);
    lease.check();
    spare_if_added_to(checkpoint_folder(lease.output(), manifest.state.step));
    draft->commit_synced();
    if (keep) prune(lease.output(), *keep, manifest.state);
    return "committed";
  }

  void advance(bool block) {
    std::vector<std::string> done;
    try {
      done = dist::together(job, [&] {
        const bool ready =
            task.valid() && (block || task.wait_for(std::chrono::seconds(0)) == std::future_status::ready);
        if (ready) result = task.get();
        return result.empty() ? "" : "y";
      });
    } catch (const std::exception& error) {
      if (task.valid()) task.wait();
      draft.reset();
      phase = Phase::idle;
      job.barrier();  // the space is free again before any rank ends the job
      throw SystemError("the checkpoint of step {} was not saved, and earlier ones are intact: {}",
                        manifest.state.step, error.what());
    }
    if (std::ranges::any_of(done, &std::string::empty)) return;
    if (phase == Phase::writing) {
      begin(Phase::committing,
            [this, reports = dist::gather_on_rank_zero(job, result)] { return commit(reports); });
    } else {
      draft.reset();
      phase = Phase::idle;
    }
  }
};

CheckpointWriter::CheckpointWriter(dist::Job& job, const OutputLease& lease, std::optional<int64_t> keep)
    : state_(std::make_unique<State>(job, lease, keep)) {
  dist::on_rank_zero(job, [&] {
    const fs::path probe = checkpoints_folder(lease.output()) / ".step-probe";
    make_folders(probe.parent_path());
    write_file(probe, "probe");
    fs::remove(probe);
    return "";
  });
}

CheckpointWriter::~CheckpointWriter() = default;

void CheckpointWriter::save(const CheckpointState& state, const std::vector<SavedTensor>& tensors) {
  wait();
  dist::Job& job = state_->job;
  const dist::Job::LongWork work(job, fmt::format("saving the checkpoint of step {}", state.step));
  auto snapshot = std::make_shared<Snapshot>(take_snapshot(tensors, job.rank(), job.size()));
  const std::vector<std::string> hashes = dist::gather_on_rank_zero(job, snapshot->replica_hash);
  const auto differing =
      std::ranges::find_if(hashes, [&](const std::string& hash) { return hash != hashes[0]; });
  const std::string faulty =
      job.broadcast(differing == hashes.end() ? "" : std::to_string(differing - hashes.begin()));
  if (!faulty.empty()) {
    throw SystemError(
        "at step {} the replica of rank {} differs from that of rank 0, which points to faulty hardware. "
        "Nothing was saved; run the command again to go on from the last checkpoint",
        state.step, faulty);
  }

  state_->manifest = {state, snapshot->tensors};
  const fs::path draft_path = dist::on_rank_zero(job, [&] {
    const fs::path& output = state_->lease.output();
    state_->lease.check();
    state_->draft = std::make_unique<DraftFolder>(checkpoint_folder(output, state.step));
    return state_->draft->path().string();
  });
  state_->begin(State::Phase::writing, [snapshot, path = draft_path / rank_file_name(job.rank())] {
    return write_rank_file(path, *snapshot);
  });
}

void CheckpointWriter::poll() {
  if (state_->phase != State::Phase::idle) state_->advance(false);
}

void CheckpointWriter::wait() {
  while (state_->phase != State::Phase::idle) {
    const dist::Job::LongWork work(
        state_->job, fmt::format("writing the checkpoint of step {}", state_->manifest.state.step));
    state_->advance(true);
  }
}

}  // namespace upcast
