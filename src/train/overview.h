// What a run tells the user about itself before it starts.
#pragma once

#include "src/engine/memory_check.h"
#include "src/engine/platform.h"
#include "src/train/progress.h"

namespace upcast {

inline constexpr std::string_view kPromptsAreNotShared =
    "This model has recurrent or convolutional layers, which cannot share a prompt between two answers, so "
    "each pair's prompt is computed twice";

struct TrainingPlan {
  MemoryPlan memory;
  // A list of {"part", "dtype", "bytes_per_rank"}: base, adapter, gradients, moments and compute. The last
  // one's bytes are the activations and scratch that the memory model expects.
  Json precision;
};

// The first store is for training, and any other for evaluation.
Workload training_workload(const Hardware& hardware, const Config& config, const Model& model, Stores stores);

// Says what will be trained.
void announce_training(const Platform& platform, const Config& config, const Model& model, Stores stores,
                       const Progress& progress);

// Chooses the memory plan, and prints it.
TrainingPlan plan_training(const Hardware& hardware, const Config& config, const Model& model,
                           const Workload& workload);

// Refuses an example that cannot fit.
void check_training_memory(const Hardware& hardware, const Config& config, const Model& model, Stores stores);

// "2 ranks share each copy of the base; micro-batches of up to 1024 tokens, with recomputation"
std::string describe(const MemoryPlan& plan);

}  // namespace upcast
