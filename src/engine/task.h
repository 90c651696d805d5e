// A task is a batch under one adapter set and one objective. The engine runs several tasks in one walk
// through the stages, so that each gather serves them all.
#pragma once

#include "src/objective/objective.h"

namespace upcast {

struct PackedBatch {
  // This rank's micro-batches. Those of a round pass through each stage together. Every rank has as many
  // rounds, of which some may be empty.
  std::vector<std::vector<MicroBatch>> rounds;
  BatchCounts counts;
  std::vector<int64_t> examples;           // of all the ranks, by their places
  std::vector<size_t> most_micro_batches;  // that any rank has, in each round
};

enum class Mode {
  evaluation,  // forward only
  training,    // also leaves the gradients in the adapter set
};

struct Task {
  const PackedBatch* batch = nullptr;
  const AdapterSet* adapter = nullptr;  // the model's
  const Objective* objective = nullptr;
  Mode mode = Mode::evaluation;
  double loss_scale = 1;                // multiplies the gradients
  std::optional<uint64_t> dropout_key;  // unset: no dropout
  // As in WholeBatch. The notes start as zeros, and reach every rank in the task's result.
  at::Tensor reference;
  at::Tensor surveyed;
  at::Tensor notes;

  WholeBatch whole() const { return {batch->counts, reference, surveyed, notes}; }
  bool trains() const { return mode == Mode::training; }
  // A batch with nothing to count has a loss and a gradient of zero.
  double denominator() const {
    const double count = objective->denominator(batch->counts);
    return count > 0 ? count : 1;
  }
  ReadoutRequest readout_request() const {
    if (!trains()) return {};
    using Gradient = ReadoutRequest::Gradient;
    return {objective->sums_values() ? Gradient::of_sum : Gradient::weighted,
            static_cast<float>(loss_scale / denominator())};
  }
};

}  // namespace upcast
