// What a run tells the user about itself before it starts.
#pragma once

#include "src/train/memory_plan.h"

namespace upcast {

// A list of {"part", "dtype", "bytes_per_rank"}: base, adapter, gradients, moments and compute. The last
// one's bytes are the activations and scratch that the memory model expects.
Json precision_table(const Model& model, const Config& config, kernels::Compute compute,
                     const MemoryEstimate& bytes);

void print_precision_table(const Json& table);

// "2 ranks share each copy of the base; micro-batches of up to 1024 tokens, with recomputation"
std::string describe(const MemoryPlan& plan);

}  // namespace upcast
