// MemoryModel's choice among the plans that fit. memory_plan.cpp has its estimates.
#include <algorithm>

#include "src/engine/memory_plan.h"
#include "src/support/error.h"

namespace upcast {
namespace {

// Larger micro-batches gain no speed, and below the smaller size recomputation is the cheaper way to fit.
struct MicroBatchRange {
  int64_t largest;
  int64_t smallest;
  int64_t starving;  // up to here, a product's time goes into reading its weights
};

MicroBatchRange useful_micro_batches(at::DeviceType device) {
  return device != at::kCPU ? MicroBatchRange{16384, 2048, 512} : MicroBatchRange{512, 256, 128};
}

// Gathers and all-reduces are mostly hidden, but not for free.
double likely_seconds(const UpdateCost& cost) {
  return cost.least_seconds() + (cost.most_seconds() - cost.least_seconds()) / 4;
}

}  // namespace

std::vector<int> MemoryModel::shard_sizes() const {
  const ShardSize& wanted = config_.parallel.shard_size;
  const int ranks = hardware_.ranks;
  if (wanted.kind == ShardSize::Kind::all) return {ranks};
  if (wanted.kind == ShardSize::Kind::node) return {hardware_.node_size};
  if (wanted.kind == ShardSize::Kind::fixed) {
    if (ranks % wanted.ranks != 0) {
      throw InputError(
          "parallel.shard_size is {}, which does not divide the job's {} rank(s). "
          "Use a divisor, or auto",
          wanted.ranks, ranks);
    }
    return {static_cast<int>(wanted.ranks)};
  }
  std::vector<int> sizes;
  for (int size = hardware_.node_size; size <= ranks; size += hardware_.node_size) {
    if (ranks % size == 0) sizes.push_back(size);
  }
  return sizes;
}

std::vector<int> MemoryModel::expert_sizes() const {
  const std::vector<LayerFacts::Experts>& layers = model_.facts().experts;
  if (layers.empty()) return {1};
  for (const AdapterSet& set : model_.adapters()) {
    if (set.parameters.values().defined() && set.parameters.has_experts())
      return {set.parameters.placement().experts.size};
  }
  const int ranks = hardware_.ranks;
  if (const std::optional<int64_t> wanted = config_.parallel.expert_size) {
    if (ranks % *wanted == 0) return {static_cast<int>(*wanted)};
    throw InputError(
        "parallel.expert_size is {}, which does not divide the job's {} rank(s). Use a divisor, or auto",
        *wanted, ranks);
  }
  std::vector<int> sizes;
  for (int size = 1; size <= std::min<int64_t>(ranks, layers.front().count); ++size) {
    if (ranks % size == 0) sizes.push_back(size);
  }
  return sizes;
}

// From the fastest to the one that needs least memory.
std::vector<MemoryPlan> MemoryModel::candidates(int shard_size, int expert_size) const {
  const TrainConfig& train = config_.train;
  const MicroBatchRange range = useful_micro_batches(hardware_.device);
  // Only the block inputs that recomputation keeps are offloaded, so offloading turns `recompute: auto` on.
  const std::optional<bool> wanted = !workload_.training         ? false
                                     : train.offload_activations ? train.recompute.value_or(true)
                                                                 : train.recompute;
  std::vector<MemoryPlan> plans;
  for (const bool recompute : {false, true}) {
    if (wanted.value_or(recompute) != recompute) continue;
    const int64_t smallest = wanted || recompute ? range.smallest / 8 : range.smallest;
    for (int64_t tokens = range.largest; tokens >= smallest; tokens /= 2) {
      MemoryPlan plan{.shard_size = shard_size,
                      .expert_size = expert_size,
                      .micro_batch_tokens = train.micro_batch_tokens.value_or(tokens),
                      .recompute = recompute,
                      .offload = train.offload_activations,
                      .spare = spare_,
                      .sharing_tokens = workload_.is_sweep && expert_size == 1 ? range.starving : 0};
      plan.largest_micro_batch = micro_batch(plan);
      // A much shorter second micro-batch would hide little.
      const bool has_second = 3 * plan.largest_micro_batch <= 2 * workload_.rank_tokens;
      if (expert_size > 1 && has_second && tokens >= range.smallest) plans.emplace_back(plan).lanes = 2;
      plans.push_back(plan);
    }
  }
  return plans;
}

MemoryPlan MemoryModel::with_longest_round(MemoryPlan plan) const {
  const int64_t least = plan.lanes * micro_batch(plan);
  if (workload_.training && !plan.recompute) {
    // Each micro-batch of the round keeps its activations, and room for the rows that its experts may get.
    if (plan.lanes > 1) std::tie(plan.round_tokens, plan.round_micro_batches) = std::pair(least, plan.lanes);
    return plan;
  }
  // Where nothing is gathered, sent or widened, a longer round would cost memory and save nothing.
  if (plan.shard_size == 1 && plan.expert_size == 1 && sizes(1).widened == 0) return plan;
  const int64_t unused = hardware_.usable_bytes() - estimate(plan).total();
  // Count offloaded inputs as if they stayed on the GPU, or a round could pin any amount of host memory.
  const int64_t per_token =
      round_bytes_per_token({.expert_size = plan.expert_size, .recompute = plan.recompute});
  plan.round_tokens = std::min(workload_.rank_tokens, least + unused / per_token);
  return plan;
}

// Without divided experts, the first candidate that fits. With them, the first of each kind.
std::vector<MemoryPlan> MemoryModel::fitting_plans(int expert_size) const {
  const auto kind = [](const MemoryPlan& plan) {
    return std::tuple(plan.shard_size, plan.recompute, plan.lanes);
  };
  std::vector<MemoryPlan> plans;
  for (const int shard_size : shard_sizes()) {
    for (const MemoryPlan& plan : candidates(shard_size, expert_size)) {
      if (std::ranges::count(plans, kind(plan), kind) > 0 || !fits(plan)) continue;
      plans.push_back(with_longest_round(plan));
      if (expert_size == 1) return plans;
    }
  }
  return plans;
}

MemoryPlan MemoryModel::choose() const {
  std::vector<MemoryPlan> plans;
  std::vector<MemoryPlan> smallest;
  for (const int expert_size : expert_sizes()) {
    std::ranges::copy(fitting_plans(expert_size), std::back_inserter(plans));
    smallest.push_back(candidates(shard_sizes().back(), expert_size).back());
  }
  if (plans.empty())
    return std::ranges::min(smallest, {}, [&](const MemoryPlan& plan) { return estimate(plan).total(); });
  if (plans.size() == 1) return plans.front();

  // What crosses the network suffers most from other jobs, so the estimate alone does not decide.
  const auto leaves_node = [&](const MemoryPlan& plan) {
    return hardware_.node_size % plan.expert_size != 0;
  };
  if (std::ranges::any_of(plans,
                          [&](const MemoryPlan& plan) { return plan.expert_size > 1 && !leaves_node(plan); }))
    std::erase_if(plans, leaves_node);
  const auto seconds = [&](const MemoryPlan& plan) { return likely_seconds(cost(plan)); };
  const double close_to_best = 1.05 * seconds(std::ranges::min(plans, {}, seconds));
  std::erase_if(plans, [&](const MemoryPlan& plan) { return seconds(plan) > close_to_best; });
  return std::ranges::min(plans, {},
                          [&](const MemoryPlan& plan) { return std::pair(plan.shard_size, seconds(plan)); });
}

int choose_expert_size(const Model& model, Config config, const Hardware& hardware,
                       const Workload& workload) {
  if (model.facts().experts.empty()) return 1;
  ShardSize& shard_size = config.parallel.shard_size;
  if (shard_size.kind == ShardSize::Kind::fixed && hardware.ranks % shard_size.ranks != 0) shard_size = {};
  return MemoryModel(model, config, hardware, workload).choose().expert_size;
}

}  // namespace upcast
