// What one task accumulates on the device during a walk, and how the ranks' shares become its result.
#pragma once

#include "src/engine/walker.h"

namespace upcast {

class Tally {
 public:
  // How many fp64 figures a task needs.
  static int64_t figures_for(const Model& model, const Task& task);

  // `figures` are that many zeros on the device. Zeroes the gradients of a task that trains.
  Tally(const Platform& platform, dist::Mesh& mesh, const Model& model, const Task& task, at::Tensor figures);
  Tally(const Tally&) = delete;
  Tally& operator=(const Tally&) = delete;

  // Through these the gradients are all-reduced among their replicas, from the last to the first and a bucket
  // at a time, while backward goes on.
  TaskOutputs outputs();
  // Collective. Queues the remaining all-reduces.
  void finish();

  // The leading figures, which ranks must exchange. The notes and counters after them have been all-reduced.
  std::span<const double> rank_figures(std::span<const double> figures) const;
  TaskResult result(std::span<const double> figures, std::span<const std::span<const double>> of_ranks) const;

 private:
  void reduce_from(int64_t offset);

  const Platform& platform_;
  dist::Mesh& mesh_;
  const Model& model_;
  const Task& task_;
  std::vector<std::string> sum_names_;
  at::Tensor
      figures_;  // the gradients' sums of squares, the objective's sums and notes, the layers' counters
  at::Tensor counters_;
  int64_t unreduced_ = 0;  // the gradients before this offset have not been all-reduced
  std::vector<std::unique_ptr<dist::Pending>> pending_;
};

}  // namespace upcast
