#include "src/generate/memory.h"

#include <algorithm>

#include "kernels/arithmetic.h"
#include "src/model/readout/logits.h"
#include "src/support/error.h"
#include "src/support/log.h"

namespace upcast {

GenerationMemory::GenerationMemory(const Model& model, const Config& config, const Hardware& hardware,
                                   const Demand& demand)
    : model_(model),
      config_(config),
      hardware_(hardware),
      workload_{
          .longest_example = demand.longest_start, .rank_tokens = demand.start_tokens, .training = false},
      demand_(demand),
      slot_bytes_(
          cache_bytes_per_slot(model.facts(), demand.limits, kernels::activation_dtype(hardware.compute)) +
          Logits::bytes_per_row(model.tables(model.adapter()))) {}

int64_t GenerationMemory::wanted_slots(int64_t automatic) const {
  return std::min(config_.generate.batch_size.value_or(automatic),
                  kernels::divide_up(demand_.prompts, hardware_.ranks));
}

MemoryPlan GenerationMemory::choose() const {
  const int64_t slots = wanted_slots(1);
  const std::string remedy = slots > 1 ? "a lower generate.batch_size or generate.max_new_tokens"
                                       : "a lower generate.max_new_tokens, or shorter prompts";
  if (slot_bytes_ > hardware_.memory_bytes / slots) {
    throw InputError("a sequence of {} tokens needs {} of caches, and a rank has {} for {} of them. Try {}",
                     demand_.limits.tokens + demand_.limits.encoder_tokens, human_bytes(slot_bytes_),
                     human_bytes(hardware_.memory_bytes), slots, remedy);
  }

  Hardware left = hardware_;
  left.memory_bytes -= slots * slot_bytes_;
  // Each in turn, until one fits: nothing travels; tokens travel to their experts; the rest is gathered too.
  Config unsharded = config_;
  if (unsharded.parallel.shard_size.kind == ShardSize::Kind::automatic)
    unsharded.parallel.shard_size = {ShardSize::Kind::fixed, 1};
  Config whole = unsharded;
  if (whole.parallel.shard_size.ranks == 1)
    whole.parallel.expert_size = config_.parallel.expert_size.value_or(1);
  const MemoryModel sharded(model_, config_, left, workload_);
  MemoryPlan plan;
  for (const Config* settings : std::array<const Config*, 3>{&whole, &unsharded, &config_}) {
    plan = MemoryModel(model_, *settings, left, workload_).choose();
    if (sharded.fits(plan)) break;
  }
  plan.round_tokens = 0;
  if (!sharded.fits(plan)) {
    warn(
        "generation may need {} per rank, and {} is usable. If it runs out of memory, try {}; more ranks; "
        "or a narrower model.storage",
        human_bytes(sharded.estimate(plan).total() + slots * slot_bytes_),
        human_bytes(hardware_.usable_bytes()), remedy);
  }
  return plan;
}

int64_t GenerationMemory::slots(const MemoryPlan& plan, bool beside_training) const {
  // The products are no faster per row beyond this, and answers would only come later.
  constexpr int64_t kMostUseful = 256;
  const MemoryPlan one_micro_batch{.shard_size = plan.shard_size,
                                   .expert_size = plan.expert_size,
                                   .micro_batch_tokens = plan.micro_batch_tokens,
                                   .spare = plan.spare,
                                   .lanes = plan.lanes};
  int64_t used = MemoryModel(model_, config_, hardware_, workload_).estimate(one_micro_batch).total();
  if (beside_training)
    used += MemoryModel(model_, config_, hardware_, {.training = true}).estimate(plan).moments;
  const int64_t room = (hardware_.usable_bytes() - used) / slot_bytes_;
  const int64_t fitting = std::clamp<int64_t>(room, 1, kMostUseful);
  if (!beside_training) return wanted_slots(fitting);

  const std::string problem = fmt::format(
      "generate.samples: a prompt and its answer have up to {} tokens, for which a rank may need {}, and {} "
      "is "
      "usable. Try a lower generate.max_new_tokens, or shorter prompts in generate.prompts",
      demand_.limits.tokens + demand_.limits.encoder_tokens, human_bytes(used + slot_bytes_),
      human_bytes(hardware_.usable_bytes()));
  if (slot_bytes_ > hardware_.memory_bytes) throw InputError("{}", problem);
  if (room < 1) warn("{}", problem);
  return std::min(wanted_slots(fitting), fitting);
}

}  // namespace upcast
