// An objective's loss and metrics over a whole store.
#pragma once

#include "src/train/task_runner.h"

namespace upcast {

struct Evaluation {
  double loss = 0;
  Metrics metrics;  // and then NAME_loss and NAME_METRIC, for each source that has a name
  BatchCounts counts;
};

// Collective. Goes through the runner's first epoch. One result for each of the engine's adapter sets,
// which all share every all-gather. Empty if the engine was asked to stop before the end. A loss
// that is not finite throws NumericalError, whose advice depends on `updated`: whether training has changed
// the adapter yet.
std::vector<Evaluation> evaluate(Engine& engine, TaskRunner& data, bool updated);

// For evaluate_model(). Its batches are large enough for all the ranks, unless the loss may depend on them.
TaskRunner evaluation_data(const Platform& platform, const Config& config, const Objective& objective,
                           const StoreRef& store);

// How to divide the experts of a model whose parameters are not allocated yet, for evaluate_model() on
// `data`.
int expert_size_to_evaluate(const Platform& platform, const Config& config, const Model& model,
                            const std::optional<StoreRef>& data);

// evaluate(), on a base that is loaded for this call.
std::vector<Evaluation> evaluate_model(const Platform& platform, const Config& config, const Model& model,
                                       TaskRunner& data, const std::function<bool()>& should_stop = {});

}  // namespace upcast
