// A model of one rank's memory, and the fastest settings that it says will fit. No setting here changes the
// result, beyond rounding.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "src/config/config.h"
#include "src/engine/update_cost.h"
#include "src/model/model.h"

namespace upcast {

struct MemoryPlan {
  int shard_size = 1;
  int expert_size = 1;
  int64_t micro_batch_tokens = 0;
  bool recompute = false;
  bool offload = false;
  // A rank's micro-batches go through the stages together, up to this many tokens a round, so that one
  // gather, and one widening of the weights, serves them all. 0: one micro-batch at a time.
  int64_t round_tokens = 0;
  // Spare columns beside the weights and the inputs of projections, through which LoRA joins their GEMMs.
  int64_t spare = 0;
  // Of the largest micro-batch that the workload has, which may be one long example.
  int64_t largest_micro_batch = 0;
  // Micro-batches of up to this many tokens share their frozen products with others of their round.
  int64_t sharing_tokens = 0;
  // With divided experts, this many micro-batches of a round take turns in a block, so that one computes
  // while the tokens of another travel.
  int64_t lanes = 1;
  // The most in a round. 0: as many as round_tokens allows.
  int64_t round_micro_batches = 0;
};

// Bytes per rank, at the peak.
struct MemoryEstimate {
  int64_t base = 0;
  int64_t gather_buffers = 0;
  int64_t adapter = 0;
  int64_t gradients = 0;
  int64_t moments = 0;
  int64_t activations = 0;
  int64_t scratch = 0;  // logits, widened weights, and one block's temporaries
  int64_t program = 0;  // on a CPU: code and libraries

  int64_t total() const;
};

class MemoryModel {
 public:
  MemoryModel(const Model& model, const Config& config, const Hardware& hardware, const Workload& workload);

  MemoryEstimate estimate(const MemoryPlan& plan) const;
  bool fits(const MemoryPlan& plan) const { return estimate(plan).total() <= hardware_.usable_bytes(); }
  // The fastest plan that fits and obeys the config. If none fits, the one that needs least memory. Experts
  // are divided as the model's parameters are, if those are allocated.
  MemoryPlan choose() const;

  UpdateCost cost(const MemoryPlan& plan) const;
  // The number of rounds in an update.
  int64_t rounds(const MemoryPlan& plan) const;
  // What to change if a plan does not fit, most useful first.
  std::vector<std::string> advice(const MemoryPlan& plan) const;

 private:
  // What depends on the expert size, for the rank that has the most experts.
  struct Sizes {
    BaseLayout layout;
    int64_t widened = 0;             // the bytes of weights that a visit widens
    int64_t kept = 0;                // activation bytes per token that all the blocks keep for backward
    int64_t shared = 0;              // and that stages hand to later ones
    int64_t kept_of_references = 0;  // if their rows lie in one tensor with those of a set that trains
    Footprint largest;               // each figure is the largest of any block
  };

  const Sizes& sizes(int expert_size) const;
  std::vector<int> shard_sizes() const;
  std::vector<int> expert_sizes() const;
  std::vector<MemoryPlan> candidates(int shard_size, int expert_size) const;
  MemoryPlan with_longest_round(MemoryPlan plan) const;
  std::vector<MemoryPlan> fitting_plans(int expert_size) const;
  StagePass pass_of(const AdapterSet& set) const;  // for footprints: it has no tensors
  Parameters::Regions regions(const AdapterSet& set, const MemoryPlan& plan) const;
  int64_t micro_batch(const MemoryPlan& plan) const;
  int64_t tokens_in_a_block(const MemoryPlan& plan) const;
  int64_t round_bytes_per_token(const MemoryPlan& plan) const;

  const Model& model_;
  const Config& config_;
  Hardware hardware_;
  Workload workload_;
  int64_t spare_;
  int64_t blocks_;
  int64_t trained_sets_;
  mutable std::map<int, Sizes> sizes_;
};

// That of choose(). It also serves a command that may never load the base, and so accepts a
// parallel.shard_size that was meant for another job.
int choose_expert_size(const Model& model, Config config, const Hardware& hardware, const Workload& workload);

// The base as it lies in the memory of a rank with that share of the experts, and that many spare columns.
BaseLayout layout_in_memory(const Model& model, dist::Share experts, int64_t spare, kernels::Compute compute);

ParameterPlacement parameter_placement(const Config& config, int ranks, dist::Share experts);

}  // namespace upcast
