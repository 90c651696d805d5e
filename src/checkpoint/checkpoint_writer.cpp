#include "src/checkpoint/checkpoint_writer.h"

#include <algorithm>
#include <future>

#include "src/checkpoint/manifest.h"
#include "src/checkpoint/together.h"
#include "src/formats/hdf5.h"
#include "src/support/error.h"
#include "src/support/hash.h"
#include "src/support/log.h"

namespace upcast {
namespace {

constexpr int64_t kBlock = 256;  // elements that share a scale in 8-bit moments

int64_t blocks_in(int64_t elements) {
  return (elements + kBlock - 1) / kBlock;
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

// The replicated tensors are laid end to end in blocks, and each rank takes an equal run. A file then holds
// few datasets however many ranks there are.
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

// Returns what the manifest needs to know, as JSON. The file is built in memory, so a full disk meets a plain
// write, and the checksum is of the bytes that were meant.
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

// The hidden folders of saves and prunings that were interrupted.
void remove_leftovers(const fs::path& output) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(checkpoints_folder(output), ignored)) {
    if (entry.path().filename().string().starts_with(".step-")) fs::remove_all(entry.path(), ignored);
  }
}

void set_aside_after(const fs::path& output, int64_t last_step) {
  for (const auto& [step, folder] : list_checkpoints(output)) {
    if (step <= last_step) continue;
    const fs::path place =
        checkpoints_folder(output) / "set-aside" / (folder.filename().string() + "-" + unique_token());
    make_folders(place.parent_path());
    rename_durably(folder, place);
    warn("the run went back to step {}, so the checkpoint of step {} is now in {}", last_step, step,
         place.string());
  }
}

void prune(const fs::path& output, int64_t keep) {
  const std::vector<ListedCheckpoint> listed = list_checkpoints(output);
  if (std::ssize(listed) <= keep) return;
  const auto best = best_checkpoint(listed, OnDamage::fall_back);
  for (const auto& [step, folder] : std::span(listed).first(listed.size() - keep)) {
    if (best && best->step == step) continue;
    // It vanishes in one step, so that no kill leaves half a checkpoint.
    std::error_code error;
    fs::rename(folder, folder.parent_path() / fmt::format(".step-{}.pruned-{}", step, unique_token()), error);
    if (error) warn("cannot remove the old checkpoint {}: {}", folder.string(), error.message());
  }
  remove_leftovers(output);
}

}  // namespace

struct CheckpointWriter::State {
  dist::Job& job;
  const OutputLease& lease;
  std::optional<int64_t> keep;
  std::optional<int64_t> start_step;  // until the first save

  enum class Phase { idle, writing, committing } phase = Phase::idle;
  Manifest manifest;
  std::unique_ptr<StagedFolder> staged;  // on rank 0
  std::string result;                    // of this rank's part of the phase; empty until it is done
  std::future<std::string> task;         // last, so that it is joined before what it uses is destroyed

  void begin(Phase next, std::function<std::string()> work) {
    phase = next;
    result.clear();
    task = std::async(std::launch::async, std::move(work));
  }

  std::string commit(const std::vector<std::string>& reports) {
    if (!staged) return "nothing to do";
    add_rank_files(manifest, reports);
    const std::string text = manifest_text(manifest);
    parse_manifest(text, staged->path());  // what could not be read back must not displace what can
    write_file(staged->path() / kManifestFile, text);
    lease.check();
    staged->commit();
    if (keep) prune(lease.output(), *keep);
    return "committed";
  }

  void advance(bool block) {
    std::vector<std::string> results;
    try {
      results = together(job, [&] {
        const bool ready =
            task.valid() && (block || task.wait_for(std::chrono::seconds(0)) == std::future_status::ready);
        if (ready) result = task.get();
        return result;
      });
    } catch (const std::exception& error) {
      if (task.valid()) task.wait();
      staged.reset();
      phase = Phase::idle;
      job.barrier();  // the space is free again before any rank ends the job
      throw SystemError("the checkpoint of step {} was not saved, and earlier ones are intact: {}",
                        manifest.state.step, error.what());
    }
    if (std::ranges::any_of(results, &std::string::empty)) return;
    if (phase == Phase::writing) {
      begin(Phase::committing, [this, reports = std::move(results)] { return commit(reports); });
    } else {
      staged.reset();
      phase = Phase::idle;
    }
  }
};

CheckpointWriter::CheckpointWriter(dist::Job& job, const OutputLease& lease, std::optional<int64_t> keep,
                                   int64_t start_step)
    : state_(std::make_unique<State>(job, lease, keep, start_step)) {
  on_rank_zero(job, [&] {
    remove_leftovers(lease.output());
    make_folders(checkpoints_folder(lease.output()));
    write_file(checkpoints_folder(lease.output()) / ".step-probe", "probe");
    remove_leftovers(lease.output());
    return "";
  });
}

CheckpointWriter::~CheckpointWriter() = default;

void CheckpointWriter::save(const CheckpointState& state, const std::vector<SavedTensor>& tensors) {
  wait();
  dist::Job& job = state_->job;
  const dist::Job::LongWork work(job, fmt::format("saving the checkpoint of step {}", state.step));
  auto snapshot = std::make_shared<Snapshot>(take_snapshot(tensors, job.rank(), job.size()));
  const std::vector<std::string> hashes = job.all_gather(snapshot->replica_hash);
  for (size_t rank = 1; rank < hashes.size(); ++rank) {
    if (hashes[rank] == hashes[0]) continue;
    throw SystemError(
        "at step {} the replica of rank {} differs from that of rank 0, which points to faulty hardware. "
        "Nothing "
        "was saved; run the command again to go on from the last checkpoint",
        state.step, rank);
  }

  state_->manifest = {state, snapshot->tensors};
  const fs::path staging = on_rank_zero(job, [&] {
    const fs::path& output = state_->lease.output();
    state_->lease.check();
    if (const auto start = std::exchange(state_->start_step, std::nullopt)) set_aside_after(output, *start);
    state_->staged = std::make_unique<StagedFolder>(checkpoint_folder(output, state.step), kManifestFile);
    return state_->staged->path().string();
  });
  state_->begin(State::Phase::writing, [snapshot, path = staging / rank_file_name(job.rank())] {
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
