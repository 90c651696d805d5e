#include "src/engine/memory_plan.h"

#include <algorithm>

#include "dist/gather_cache.h"
#include "kernels/arithmetic.h"
#include "kernels/spare.h"

namespace upcast {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;
// The resident set of a rank that has loaded LibTorch's CUDA build and trains a model of negligible size.
constexpr int64_t kProgramBytes = 400 * kMiB;

int64_t spare_columns(const Model& model, const Hardware& hardware) {
  if (hardware.device == at::kCPU || hardware.compute == kernels::Compute::fp16) return 0;
  int64_t widest = 0;
  for (const AdapterSet& set : model.adapters()) widest = std::max(widest, set.widest_rank);
  return kernels::round_up(widest, kernels::kSpareMultiple);
}

// During a visit, a GPU keeps a converted copy of each matrix that is not stored in the GEMM's operand
// type. Under fp8 compute that is still two bytes a value: one fp8 copy each for forward and backward, or a
// bf16 copy for experts.
int64_t widening_scratch(const BaseLayout& layout, const Hardware& hardware, int64_t spare) {
  if (hardware.device == at::kCPU) return 0;
  const at::ScalarType operand = kernels::operand_dtype(hardware.compute);
  int64_t largest = 0;
  for (int unit = 0; unit < layout.units(); ++unit) {
    int64_t values = 0;
    std::vector<int> weights = layout.unit_weights(unit);
    if (const std::optional<int> resident = layout.resident_unit(unit))
      std::ranges::copy(layout.unit_weights(*resident), std::back_inserter(weights));
    for (const int index : weights) {
      const Weight& weight = layout.weights()[index];
      const bool in_fp8 =
          hardware.compute == kernels::Compute::fp8 && weight.request.role == WeightRole::projection;
      if (weight.rows > 1 && (in_fp8 || weight.format.dtype != operand))
        values += (weight.rows + spare) * (weight.cols + spare);
    }
    largest = std::max(largest, values);
  }
  return largest * static_cast<int64_t>(at::elementSize(operand));
}

}  // namespace

int64_t MemoryEstimate::total() const {
  return base + gather_buffers + adapter + gradients + moments + activations + scratch + program;
}

BaseLayout layout_in_memory(const Model& model, dist::Share experts, int64_t spare,
                            kernels::Compute compute) {
  return model.layout().with_resident_experts(experts).with_spare(spare, kernels::activation_dtype(compute));
}

ParameterPlacement parameter_placement(const Config& config, int ranks, dist::Share experts) {
  return {ranks, experts, config.optimizer.name == OptimizerName::adamw ? 1 : kernels::kMomentBlock};
}

MemoryModel::MemoryModel(const Model& model, const Config& config, const Hardware& hardware,
                         const Workload& workload)
    : model_(model),
      config_(config),
      hardware_(hardware),
      workload_(workload),
      spare_(spare_columns(model, hardware)),
      blocks_(std::ranges::count(model.stages(), true, &PlacedStage::is_block)),
      trained_sets_(std::ranges::count(model.adapters(), false, &AdapterSet::is_reference)) {}

const MemoryModel::Sizes& MemoryModel::sizes(int expert_size) const {
  if (const auto known = sizes_.find(expert_size); known != sizes_.end()) return known->second;
  const ExpertGroup experts{dist::Share::fullest(expert_size)};
  Sizes all{layout_in_memory(model_, experts.share, spare_, hardware_.compute)};
  // One copy has room for a set's LoRA, and another serves the sets that have none there.
  all.widened =
      widening_scratch(all.layout, hardware_, spare_) * std::min<int64_t>(std::ssize(model_.adapters()), 2);
  Footprint& largest = all.largest;
  for (const AdapterSet& set : model_.adapters()) {
    StagePass pass = pass_of(set);
    if (expert_size > 1) pass.experts = &experts;
    for (const PlacedStage& placed : model_.stages()) {
      const Footprint own = placed.stage->footprint(pass);
      (set.is_reference ? all.kept_of_references : all.kept) += own.kept;
      all.shared += own.shared;
      largest = {std::max(largest.kept, own.kept), std::max(largest.temporary, own.temporary),
                 std::max(largest.scratch, own.scratch)};
    }
  }
  if (workload_.has_pairs && model_.facts().can_share_prompts) {
    // Keys, values and their gradients, with each prompt repeated: for up to twice the tokens.
    int64_t width = 0;
    for (const kernels::AttentionKind& kind : model_.facts().mixer_kinds.attention)
      width = std::max(width, kind.kv_heads * kind.head_dim);
    largest.temporary += pass_of(model_.adapter()).bytes(2 * 4 * width);
  }
  // A token passes through the encoder or the decoder, and not through both.
  all.kept /= std::ssize(model_.spec().stacks());
  return sizes_.emplace(expert_size, std::move(all)).first->second;
}

// Without the padding for replicas.
Parameters::Regions MemoryModel::regions(const AdapterSet& set, const MemoryPlan& plan) const {
  return set.parameters.regions_under(
      parameter_placement(config_, plan.expert_size, dist::Share::fullest(plan.expert_size)));
}

StagePass MemoryModel::pass_of(const AdapterSet& set) const {
  return {{.device = hardware_.device, .compute = hardware_.compute, .spare = spare_}, &set};
}

int64_t MemoryModel::micro_batch(const MemoryPlan& plan) const {
  return std::min(std::max(plan.micro_batch_tokens, workload_.longest_example), workload_.rank_tokens);
}

// Of the micro-batches that are inside a block at one time.
int64_t MemoryModel::tokens_in_a_block(const MemoryPlan& plan) const {
  const int64_t tokens = micro_batch(plan);
  const int64_t sets = std::ssize(model_.adapters());
  if (plan.lanes > 1) return plan.lanes * tokens;
  return std::max(
      tokens, std::min(plan.micro_batch_tokens, sets * std::min(plan.sharing_tokens, workload_.rank_tokens)));
}

// Per adapter set, each token of a round holds four fp32 vectors of the hidden size, for the residual stream
// and the readout, and what layers share. With recomputation a set that trains also holds each block's input,
// unless those are offloaded.
int64_t MemoryModel::round_bytes_per_token(const MemoryPlan& plan) const {
  const bool inputs_here = plan.recompute && !(plan.offload && hardware_.device != at::kCPU);
  return kFloatBytes * model_.spec().hidden *
             (4 * std::ssize(model_.adapters()) + (inputs_here ? blocks_ * trained_sets_ : 0)) +
         sizes(plan.expert_size).shared;
}

MemoryEstimate MemoryModel::estimate(const MemoryPlan& plan) const {
  const Sizes& all = sizes(plan.expert_size);
  const dist::HeldBytes base = dist::held_bytes(all.layout.placed_units(plan.shard_size), plan.shard_size);
  MemoryEstimate bytes{.base = base.held, .gather_buffers = base.areas};

  const int64_t tokens = micro_batch(plan);
  const int64_t at_once = tokens_in_a_block(plan);
  const int64_t kept_by_all_blocks =
      plan.lanes * tokens * all.kept + std::min(tokens, plan.sharing_tokens) * all.kept_of_references;
  bytes.activations =
      std::max(plan.lanes * tokens, plan.round_tokens) * round_bytes_per_token(plan) +
      (plan.recompute || !workload_.training ? at_once * all.largest.kept : kept_by_all_blocks);
  bytes.scratch = at_once * all.largest.temporary + all.largest.scratch;

  for (const AdapterSet& set : model_.adapters()) {
    const StagePass pass = pass_of(set);
    bytes.scratch = std::max(bytes.scratch, model_.readout(set).scratch_bytes(pass, tokens));

    const auto [common, divided] = regions(set, plan);
    const int64_t values = common.size + divided.size;
    const at::ScalarType dtype = model_.trainable_dtype(set);
    const int64_t working_copy = dtype == pass.dtype() ? 0 : pass.bytes(values);
    bytes.adapter += values * static_cast<int64_t>(at::elementSize(dtype)) + working_copy;
    if (set.is_reference) continue;
    bytes.gradients += values * kFloatBytes;
    if (!workload_.training) continue;
    for (const auto& [size, replicas] :
         {std::pair{common.size, hardware_.ranks}, {divided.size, hardware_.ranks / plan.expert_size}}) {
      const int64_t moment = config_.optimizer.name == OptimizerName::adamw
                                 ? size * kFloatBytes
                                 : size + size / kernels::kMomentBlock * kFloatBytes;
      const auto placement = dist::place_state(config_.parallel.shard_optimizer, replicas);
      bytes.moments += dist::held_range(placement, 2 * moment, 0, replicas).size;
    }
  }
  bytes.scratch += all.widened;
  if (hardware_.device == at::kCPU) bytes.program = kProgramBytes;
  return bytes;
}

UpdateCost MemoryModel::cost(const MemoryPlan& plan) const {
  UpdateShape shape{.mesh = {hardware_.ranks, plan.shard_size, plan.expert_size},
                    .units = sizes(plan.expert_size).layout.placed_units(plan.shard_size),
                    .rounds = rounds(plan),
                    .micro_batches = kernels::divide_up(workload_.rank_tokens, micro_batch(plan)),
                    .recompute = plan.recompute,
                    .hides_exchange = plan.lanes > 1};
  for (const AdapterSet& set : model_.adapters()) {
    if (set.is_reference) continue;
    const auto [common, divided] = regions(set, plan);
    shape.common_gradients += common.size;
    shape.divided_gradients += divided.size;
  }
  return update_cost(model_, hardware_, workload_, shape);
}

int64_t MemoryModel::rounds(const MemoryPlan& plan) const {
  if (plan.round_tokens >= workload_.rank_tokens) return 1;
  const int64_t tokens = micro_batch(plan);
  return kernels::divide_up(workload_.rank_tokens, std::max<int64_t>(plan.round_tokens / tokens, 1) * tokens);
}

std::vector<std::string> MemoryModel::advice(const MemoryPlan& plan) const {
  const MemoryEstimate bytes = estimate(plan);
  std::vector<std::pair<int64_t, std::string>> options;  // with the bytes that each acts on
  const auto offer = [&](bool applies, int64_t size, const char* text) {
    if (applies) options.emplace_back(size, text);
  };
  const bool quantised = std::ranges::any_of(model_.layout().weights(),
                                             [](const Weight& weight) { return weight.format.quantised(); });
  offer(!model_.facts().experts.empty() && config_.parallel.expert_size, bytes.base,
        "parallel.expert_size=auto");
  offer(true, bytes.base, plan.shard_size < hardware_.ranks ? "parallel.shard_size=all" : "more ranks");
  const bool is_full = config_.adapter.type == AdapterType::full;
  offer(!quantised && !is_full, bytes.base, "model.storage=fp8_e4m3 or nf4");
  offer(!plan.recompute, bytes.activations, "train.recompute=true");
  offer(!plan.offload && hardware_.device != at::kCPU, bytes.activations, "train.offload_activations=true");
  offer(true, bytes.activations + bytes.scratch,
        plan.micro_batch_tokens > workload_.longest_example ? "a lower train.micro_batch_tokens"
                                                            : "a lower data.max_length");
  offer(!config_.parallel.shard_optimizer && hardware_.ranks > 1, bytes.moments,
        "parallel.shard_optimizer=true");
  offer(config_.optimizer.name == OptimizerName::adamw, bytes.moments, "optimizer.name=adamw_8bit");
  offer(true, bytes.adapter + bytes.gradients,
        is_full ? "adapter.type=lora" : "a lower adapter.r, or fewer targets");
  std::ranges::stable_sort(options, std::greater(), &std::pair<int64_t, std::string>::first);

  std::vector<std::string> advice;
  for (auto& [size, text] : options) {
    if (size >= bytes.total() / 20) advice.push_back(std::move(text));
  }
  return advice;
}

}  // namespace upcast
