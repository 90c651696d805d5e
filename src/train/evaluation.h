// The mean loss over every supervised token of a store.
#pragma once

#include "src/train/engine.h"

namespace upcast {

struct Evaluation {
  double loss = 0;
  double accuracy = 0;                 // the share of the tokens that the model ranks first
  int64_t tokens = 0;                  // supervised
  std::optional<double> end_accuracy;  // `accuracy` of those that are stop tokens, if any is
};

// Collective. Empty if the engine was asked to stop before the end. A loss that is not finite throws
// NumericalError; `updated` is for its advice.
std::optional<Evaluation> evaluate(Engine& engine, const TokenStore& store,
                                   std::span<const int64_t> stop_tokens, int64_t batch_size, bool updated);

// The same, with an engine of its own that lasts for this call.
std::optional<Evaluation> evaluate_model(const Platform& platform, const Config& config, const Model& model,
                                         const TokenStore& store, std::span<const int64_t> stop_tokens,
                                         const std::function<bool()>& should_stop = {});

}  // namespace upcast
