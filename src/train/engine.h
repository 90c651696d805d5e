// Runs a batch on all the ranks: deals and packs its examples, drives the stages, sums the gradients, and
// gives every rank the same figures. The host waits for the device once per batch.
#pragma once

#include "dist/mesh.h"
#include "src/data/batch_plan.h"
#include "src/data/token_store.h"
#include "src/train/driver.h"

namespace upcast {

struct StagedBatch {
  // This rank's micro-batches. Every rank has as many rounds, of which some may be empty.
  std::vector<std::vector<MicroBatch>> rounds;
  int64_t tokens = 0;  // over all ranks, like the next
  int64_t supervised = 0;
};

// The same on every rank.
struct BatchResult {
  double loss = 0;           // the sum over all supervised tokens
  int64_t correct = 0;       // forward only: those whose target has the largest logit
  int64_t ends = 0;          // with Walk::stop_tokens: those whose target is one of them,
  int64_t correct_ends = 0;  // and has the largest logit
  double gradient_norm = 0;  // of the summed gradients, still scaled
  // Whether every rank's own gradients, their sum and its norm are finite.
  bool gradients_finite = true;
  bool stop_requested = false;  // on any rank, like the next
  bool save_requested = false;
  int64_t peak_memory_bytes = 0;
  at::Tensor expert_load;  // on the host: the tokens of each expert of each layer, if the model has any
};

class Engine {
 public:
  // Collective. Loads this rank's share of the base. `model`'s parameters must be allocated.
  Engine(const Platform& platform, const Model& model, const MemoryPlan& plan);

  StagedBatch stage(const TokenStore& store, std::span<const int64_t> examples) const;

  // Collective. With a gradient scale, it leaves the gradients summed over the ranks in the adapter.
  // `meanwhile` is called once all the work is queued, before waiting for it.
  BatchResult run(const StagedBatch& batch, Walk walk, const std::function<void()>& meanwhile = {});

  const Platform& platform() const { return platform_; }
  const Model& model() const { return model_; }
  const FrozenBase& base() const { return base_; }

  // Asked once per batch, for BatchResult. Either may be empty.
  std::function<bool()> should_stop;
  std::function<bool()> should_save;

 private:
  const Platform& platform_;
  const Model& model_;
  MemoryPlan plan_;
  dist::Mesh mesh_;
  BaseLayout layout_;
  FrozenBase base_;
  Driver driver_;
  Packer packer_;
};

Hardware hardware_of(const Platform& platform);

// For batches of `batch_size` from any of the stores.
Workload workload_of(std::span<const TokenStore* const> stores, int64_t batch_size, int ranks, bool training);

}  // namespace upcast
