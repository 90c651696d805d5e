// An objective's loss and metrics over a whole store.
#pragma once

#include "src/engine/engine.h"

namespace upcast {

struct Evaluation {
  double loss = 0;
  Metrics metrics;
  BatchCounts counts;
};

// Collective. One result for each of the model's adapter sets, which share every all-gather. Empty if the
// engine was asked to stop before the end. A loss that is not finite throws NumericalError, whose advice
// depends on `updated`: whether training has changed the adapter yet.
std::vector<Evaluation> evaluate(Engine& engine, const Objective& objective, const TokenStore& store,
                                 int64_t batch_size, bool updated);

// The same, on a base that is loaded for this call.
std::vector<Evaluation> evaluate_model(const Platform& platform, const Config& config, const Model& model,
                                       const Objective& objective, const TokenStore& store,
                                       const std::function<bool()>& should_stop = {});

}  // namespace upcast
