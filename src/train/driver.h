// Walks micro-batches through the stages: forward, through the head, and backward. It issues every gather
// itself, in an order that depends on the model alone, so a rank without examples stays in step with the
// others.
#pragma once

#include <functional>
#include <span>

#include "src/base/frozen_base.h"
#include "src/train/memory_plan.h"
#include "src/train/offload.h"
#include "src/train/platform.h"
#include "src/train/trace.h"

namespace upcast {

struct Walk {
  std::string activity;  // "step 3", for messages
  // What the summed loss is multiplied by, for its gradient. Unset: forward only.
  std::optional<float> gradient_scale;
  std::optional<uint64_t> dropout_key;
  Probe* probe = nullptr;
  Trace* trace = nullptr;
  at::Tensor expert_load;
  at::Tensor stop_tokens;  // int64, on the device; may be undefined
  // fp64 [3]. A forward-only walk adds the targets that have the largest logit, those that are stop tokens,
  // and those that are both.
  at::Tensor counts;
  // Told, as backward goes on, the offset from which this walk has done with the gradients. May be empty.
  std::function<void(int64_t offset)> gradients_done;
};

class Driver {
 public:
  Driver(const Platform& platform, const Model& model, FrozenBase& base, const MemoryPlan& plan)
      : platform_(platform), model_(model), base_(base), plan_(plan) {
    if (plan.offload && !platform.device().is_cpu()) offload_stream_.emplace(platform.device());
  }

  // Collective over the shard group. Adds to the adapter's gradients, and to `loss` (fp64) the sum over
  // tokens.
  void run(std::span<const MicroBatch> batches, const Walk& walk, const at::Tensor& loss);

 private:
  struct Lane;
  void forward(size_t index, bool keep, StagePass pass, Lane& lane) const;
  void backward(size_t index, StagePass pass, Lane& lane) const;

  const Platform& platform_;
  const Model& model_;
  FrozenBase& base_;
  MemoryPlan plan_;
  std::optional<dist::CopyStream> offload_stream_;
};

// Queues a copy on the current stream. The host may read the result only after waiting for the device.
at::Tensor to_host(const at::Tensor& tensor);

struct Visit {
  enum class Kind { forward, head, backward };
  Kind kind;
  size_t index;  // of the stage, or of the head's slice
  int unit;      // negative if it reads no frozen weight
};

// In order. Backward ends at the first stage that trains.
std::vector<Visit> visits_of(const Model& model, bool with_backward);

}  // namespace upcast
