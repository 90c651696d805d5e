// A loaded base, and the walks on it: it drives the stages, all-reduces the gradients, and gives every rank
// the same figures. One walk may serve several runs. The host waits for the device at its end, and otherwise
// only where tokens travel to their experts.
#pragma once

#include "src/engine/driver.h"

namespace upcast {

// These two are the same on every rank.
struct TaskResult {
  Sums sums;
  double loss = 0;
  Metrics metrics;           // the objective's and, in training, the layers'
  double gradient_norm = 0;  // of the summed gradients, still scaled
  // Whether every rank's own gradients, their sum and its norm are finite.
  bool gradients_finite = true;
  at::Tensor notes;  // Task::notes, on the host and in fp64
};

struct WalkResult {
  std::vector<TaskResult> tasks;
  bool stop_requested = false;  // on any rank, like the next
  bool save_requested = false;
  int64_t peak_memory_bytes = 0;
  // The request's share of what the walk gathered. If some requests are updates, they share all of it.
  int64_t gathered_bytes = 0;
};

// What one run wants of a walk. The tasks' parameters must be allocated. Any of the functions may be empty.
struct WalkRequest {
  std::span<const Task> tasks;
  Walk walk;
  std::function<void()> meanwhile;  // called once all the work is queued, before waiting for it
  std::function<bool()> should_stop;
  std::function<bool()> should_save;
  WalkResult result;
};

class Walker {
 public:
  // Collective. Loads this rank's share of the model's frozen weights, for any of its adapter sets.
  Walker(const Platform& platform, const Model& model, const MemoryPlan& plan);

  // Collective. Fills in each request's result. A task that trains leaves its gradients, summed over their
  // replicas, in its adapter set. The walk has the first request's activity, probe and trace.
  void run(std::span<WalkRequest* const> requests);

  const Platform& platform;
  const Model& model;
  const MemoryPlan plan;
  dist::Mesh mesh;
  FrozenBase base;

 private:
  Driver driver_;
};

}  // namespace upcast
