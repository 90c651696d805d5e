// Walks micro-batches through the stages: forward, through the readout, and backward. It issues
// every gather, in the order of visits.h.
#pragma once

#include <functional>

#include "src/base/frozen_base.h"
#include "src/engine/memory_plan.h"
#include "src/engine/offload.h"
#include "src/engine/platform.h"
#include "src/engine/shared_products.h"
#include "src/engine/trace.h"
#include "src/engine/visits.h"

namespace upcast {

// A walk's name for messages, and its optional probe and trace.
struct Walk {
  std::string activity;  // "step 3", for messages
  Probe* probe = nullptr;
  Trace* trace = nullptr;
  bool is_update = false;  // or part of one
};

// Where the results of one task go.
struct TaskOutputs {
  DeviceSums sums;
  at::Tensor counters;  // for StagePass; may be undefined
  // Called after each stage's backward in the last round, with the offset from which the adapter set's
  // gradients are complete. May be empty.
  std::function<void(int64_t offset)> gradients_complete;
};

// Collective. For the passes on a base that was loaded for `plan`. Nothing if every rank has all the experts.
std::optional<ExpertGroup> expert_group(const Platform& platform, dist::Mesh& mesh, const MemoryPlan& plan);

class Driver {
 public:
  // Collective.
  Driver(const Platform& platform, const Model& model, dist::Mesh& mesh, FrozenBase& base,
         const MemoryPlan& plan);

  // Collective over the shard and expert groups. Walks every round of the tasks' batches, and adds to
  // `outputs`, which has an entry for each task, and to the gradients of the sets that train. In the readout,
  // tasks go in their order.
  void run(std::span<const Task> tasks, std::span<const TaskOutputs> outputs, const Walk& walk);

 private:
  struct Lane;
  std::vector<Lane> lanes_of(std::span<const Task> tasks, std::span<const TaskOutputs> outputs, size_t round,
                             OffloadedInputs* offloaded) const;
  void find_sharing(std::span<Lane> lanes) const;
  void run_round(std::span<const Visit> visits, std::span<Lane> lanes, const Walk& walk,
                 const std::function<void(const PlacedStage&)>& after_backward);
  void run_lanes(const PlacedStage* stage, std::span<Lane> lanes, const std::function<void(Lane&)>& run);
  StagePass pass_for(const Lane& lane, const PlacedStage* stage, const UnitView& weights,
                     const Walk& walk) const;
  void forward(size_t index, StagePass pass, Lane& lane) const;
  void read_out(size_t visits_left, const StagePass& pass, Lane& lane) const;
  void backward(size_t index, StagePass pass, Lane& lane) const;
  void serve(const Visit& visit, StagePass pass, Lane& lane) const;

  const Platform& platform_;
  const Model& model_;
  FrozenBase& base_;
  MemoryPlan plan_;
  std::optional<ExpertGroup> experts_;
  SharedProducts shared_;
  std::optional<dist::CopyStream> offload_stream_;
};

}  // namespace upcast
