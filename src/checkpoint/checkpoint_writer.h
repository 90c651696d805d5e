// Saving checkpoints in the background.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/lease.h"

namespace upcast {

// Every rank lists the same names in the same order. A name is GROUP/PARAMETER: "adapter/...", "exp_avg/...".
struct SavedTensor {
  std::string name;
  at::Tensor data;  // on any device; fp32, bf16, fp16 or uint8. Slices start at multiples of 256 elements

  // Unset: `data` is the whole tensor, identical on every rank. Set (on every rank): the tensor is
  // sharded, and `data` is this rank's contiguous range of it, flattened and possibly empty. The
  // ranges cover it exactly.
  struct Part {
    std::vector<int64_t> shape;  // of the whole
    int64_t first = 0;
  };
  std::optional<Part> part;
};

// In CheckpointState::resolved: the last step before wsd's decay, whose checkpoint is never pruned.
inline constexpr const char* kStableStepKey = "stable_step";

// Every method is collective and belongs to the main thread. A failure throws on every rank.
class CheckpointWriter {
 public:
  // Keeps the newest `keep` checkpoints, or all if that is unset, plus the best and the last stable one.
  CheckpointWriter(dist::Job& job, const OutputLease& lease, std::optional<int64_t> keep);
  ~CheckpointWriter();  // abandons a save under way; never communicates
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;

  // Waits for the previous save, confirms that the replicas are identical and copies this rank's slices. The
  // tensors may change as soon as it returns. Saving a step again replaces its checkpoint.
  void save(const CheckpointState& state, const std::vector<SavedTensor>& tensors);
  // Advances a background save without waiting for it; call it every step. It communicates
  // only during a save.
  void poll();
  // Returns once the last save is committed and older checkpoints are pruned.
  void wait();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace upcast
