#include "src/train/memory_plan.h"

#include <algorithm>

#include "dist/gather_cache.h"
#include "src/base/codecs/packed_matrix.h"
#include "src/model/branch.h"
#include "src/support/error.h"

namespace upcast {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kFloat = 4;
// The resident set of a rank that has loaded LibTorch's CUDA build and trains a model of negligible size.
constexpr int64_t kProgramBytes = 400 * kMiB;

// Larger micro-batches gain no speed, and below the smaller size recomputation is the cheaper way to fit.
struct MicroBatchRange {
  int64_t largest;
  int64_t smallest;
};

MicroBatchRange useful_micro_batches(at::DeviceType device) {
  return device != at::kCPU ? MicroBatchRange{16384, 2048} : MicroBatchRange{512, 256};
}

// In activations per token.
struct BranchSize {
  int64_t kept = 0;
  int64_t temporary = 0;
};

BranchSize size_of(const ModelSpec& model, const AttentionLayerSpec& attention) {
  const int64_t queries = model.heads * model.head_dim;
  const int64_t keys = model.kv_heads * model.head_dim;
  const int64_t before_norms = attention.query_norm.empty() ? 0 : queries + keys;
  return {2 * queries + 2 * keys + before_norms, 2 * queries + 2 * keys};
}

BranchSize size_of(const ModelSpec& /*model*/, const FeedForwardSpec& dense) {
  const int64_t wide = std::ssize(dense.inputs) * dense.width;
  return {wide, wide + dense.width};
}

BranchSize size_of(const ModelSpec& model, const ExpertsSpec& experts) {
  return {experts.chosen * (2 * experts.width + model.hidden),
          experts.chosen * (3 * experts.width + 4 * model.hidden)};
}

// Rows stay a multiple of 128 bytes apart, which is what a GPU's products read fastest.
int64_t spare_columns(const Model& model, const Hardware& hardware) {
  constexpr int64_t kMultiple = 64;
  const bool rides = hardware.compute != kernels::Compute::fp16;
  return rides && hardware.device != at::kCPU ? divide_up(model.adapter().widest_rank, kMultiple) * kMultiple
                                              : 0;
}

// For the length of a visit, a GPU keeps a copy of each matrix that is not stored as it computes. That is two
// bytes a value in fp8 too: one for each direction, or bf16 for experts.
int64_t widening_scratch(const BaseLayout& layout, const Hardware& hardware, int64_t spare) {
  if (hardware.device == at::kCPU) return 0;
  const at::ScalarType operand =
      hardware.compute == kernels::Compute::fp16 ? at::kHalf : kernels::activation_dtype(hardware.compute);
  int64_t largest = 0;
  for (int unit = 0; unit < layout.units(); ++unit) {
    int64_t values = 0;
    for (const int index : layout.unit_weights(unit)) {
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

// DoRA, LoHa and LoKr form fp32 matrices of a projection's size, for one projection at a time.
int64_t adapter_scratch(const Model& model) {
  const AdapterConfig& adapter = model.adapter().config;
  // LoHa's backward holds both factors, the delta's gradient, and that of each factor.
  const int64_t copies = adapter.type == AdapterType::loha   ? 5
                         : adapter.type == AdapterType::lokr ? 3
                         : adapter.use_dora                  ? 1
                                                             : 0;
  int64_t largest = 0;
  for (const Weight& weight : model.layout().weights()) {
    if (weight.request.role == WeightRole::projection) largest = std::max(largest, weight.rows * weight.cols);
  }
  return copies * kFloat * largest;
}

}  // namespace

int64_t Hardware::usable_bytes() const {
  return memory_bytes - memory_bytes / 12 - (device != at::kCPU ? 1024 * kMiB : 0);
}

int64_t MemoryEstimate::total() const {
  return base + gather_buffers + adapter + gradients + moments + activations + scratch + program;
}

BaseLayout layout_in_memory(const Model& model, int64_t spare, kernels::Compute compute) {
  return model.layout().with_spare(spare, kernels::activation_dtype(compute));
}

at::ScalarType trainable_dtype(const Model& model) {
  if (model.adapter().config.autocast_adapter_dtype) return at::kFloat;
  return model.layout().weights().front().format.dtype;  // the embedding's, which is never quantised
}

MemoryModel::MemoryModel(const Model& model, const Config& config, const Hardware& hardware,
                         const Workload& workload)
    : model_(model),
      config_(config),
      hardware_(hardware),
      workload_(workload),
      element_(static_cast<int64_t>(at::elementSize(kernels::activation_dtype(hardware.compute)))),
      spare_(spare_columns(model, hardware)),
      unit_sizes_(layout_in_memory(model, spare_, hardware.compute).unit_sizes()),
      widened_(widening_scratch(model.layout(), hardware, spare_)) {
  const ModelSpec& spec = model.spec();
  for (const StackSpec* stack : spec.stacks()) {
    for (const BlockSpec& block : stack->blocks) {
      int64_t kept = 0;
      for (const SublayerSpec& sublayer : block.sublayers) {
        const BranchSize branch =
            std::visit([&](const auto& kind) { return size_of(spec, kind); }, sublayer.branch);
        const int64_t inputs = sublayer.after_branch.empty() ? 1 : 2;
        kept += kFloat * spec.hidden + element_ * (inputs * spec.hidden + branch.kept + 2 * spare_);
        const auto* dense = std::get_if<FeedForwardSpec>(&sublayer.branch);
        if (dense && keeps_activation(hardware.device)) kept += element_ * dense->width;
        // DoRA also keeps each projection's output from before its scaling.
        if (config.adapter.use_dora) kept += element_ * (spec.hidden + branch.kept);
        temporaries_ = std::max(temporaries_, 3 * kFloat * spec.hidden + element_ * branch.temporary);
        // cuDNN's backward sums each query head's three gradients in fp32, for a bucket of up to twice the
        // tokens.
        if (hardware.device != at::kCPU && std::holds_alternative<AttentionLayerSpec>(sublayer.branch)) {
          temporaries_ = std::max(temporaries_, 3 * kFloat * (spec.hidden + 2 * spec.heads * spec.head_dim));
        }
      }
      ++blocks_;
      kept_ += kept;
      most_kept_ = std::max(most_kept_, kept);
    }
  }
  // A token passes through the encoder or the decoder, and not through both.
  kept_ /= std::ssize(spec.stacks());
}

int64_t MemoryModel::micro_batch(const MemoryPlan& plan) const {
  return std::min(std::max(plan.micro_batch_tokens, workload_.longest_example), workload_.rank_tokens);
}

// Every token of a round has its place in the stream and in the head, and an input to each recomputed block.
int64_t MemoryModel::round_bytes_per_token(const MemoryPlan& plan) const {
  const bool inputs_here = plan.recompute && !(plan.offload && hardware_.device != at::kCPU);
  return kFloat * model_.spec().hidden * (4 + (inputs_here ? blocks_ : 0));
}

MemoryEstimate MemoryModel::estimate(const MemoryPlan& plan) const {
  const dist::Footprint base =
      dist::footprint_of(dist::place_units(unit_sizes_, plan.shard_size), plan.shard_size);
  MemoryEstimate bytes{.base = base.held, .gather_buffers = base.areas};

  const int64_t values = model_.parameters().size();
  const auto value_bytes = static_cast<int64_t>(at::elementSize(trainable_dtype(model_)));
  const bool has_working_copy = trainable_dtype(model_) != kernels::activation_dtype(hardware_.compute);
  bytes.adapter = values * (value_bytes + (has_working_copy ? element_ : 0));
  bytes.gradients = values * kFloat;
  if (workload_.training) {
    const int64_t moment = config_.optimizer.name == OptimizerName::adamw
                               ? values * kFloat
                               : values + values / kernels::kMomentBlock * kFloat;
    const auto placement = dist::place_state(config_.parallel.shard_optimizer, hardware_.ranks);
    bytes.moments = dist::held_range(placement, 2 * moment, 0, hardware_.ranks).size;
  }

  const int64_t tokens = micro_batch(plan);
  bytes.activations = std::max(tokens, plan.round_tokens) * round_bytes_per_token(plan) +
                      tokens * (plan.recompute || !workload_.training ? most_kept_ : kept_);
  const Head& head = model_.head();
  const int64_t logits = std::min(tokens, head.chunk_tokens(hardware_.device)) * head.slice_rows() * element_;
  bytes.scratch = std::max(logits, tokens * temporaries_ + adapter_scratch(model_));
  bytes.scratch += widened_;
  if (hardware_.device == at::kCPU) bytes.program = kProgramBytes;
  return bytes;
}

std::vector<int> MemoryModel::shard_sizes() const {
  const ShardSize& wanted = config_.parallel.shard_size;
  const int ranks = hardware_.ranks;
  if (wanted.kind == ShardSize::Kind::all) return {ranks};
  if (wanted.kind == ShardSize::Kind::node) return {hardware_.node_size};
  if (wanted.kind == ShardSize::Kind::fixed) {
    if (ranks % wanted.ranks != 0) {
      throw InputError(
          "parallel.shard_size is {}, which does not divide the job's {} rank(s). Use a divisor, or "
          "auto",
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

// From the fastest to the one that needs least memory.
std::vector<MemoryPlan> MemoryModel::candidates(int shard_size) const {
  const TrainConfig& train = config_.train;
  const MicroBatchRange range = useful_micro_batches(hardware_.device);
  // Offloading is of the inputs that recomputation keeps, so asking for it asks for both.
  const std::optional<bool> wanted = !workload_.training         ? false
                                     : train.offload_activations ? train.recompute.value_or(true)
                                                                 : train.recompute;
  std::vector<MemoryPlan> plans;
  for (const bool recompute : {false, true}) {
    if (wanted.value_or(recompute) != recompute) continue;
    const int64_t smallest = wanted || recompute ? range.smallest / 8 : range.smallest;
    for (int64_t tokens = range.largest; tokens >= smallest; tokens /= 2) {
      plans.push_back({.shard_size = shard_size,
                       .micro_batch_tokens = train.micro_batch_tokens.value_or(tokens),
                       .recompute = recompute,
                       .offload = train.offload_activations,
                       .spare = spare_});
    }
  }
  return plans;
}

MemoryPlan MemoryModel::choose() const {
  std::vector<MemoryPlan> plans;
  for (const int shard_size : shard_sizes())
    std::ranges::copy(candidates(shard_size), std::back_inserter(plans));
  const auto fitting = std::ranges::find_if(plans, [&](const MemoryPlan& plan) { return fits(plan); });
  if (fitting == plans.end()) return plans.back();

  MemoryPlan plan = *fitting;
  // Where nothing is gathered or widened, a longer round would cost memory and save nothing.
  if ((plan.shard_size > 1 || widened_ > 0) && (plan.recompute || !workload_.training)) {
    const int64_t unused = hardware_.usable_bytes() - estimate(plan).total();
    // Offloaded inputs count as if they stayed here. Otherwise a round could pin any amount of host memory.
    const int64_t per_token = round_bytes_per_token({.recompute = plan.recompute});
    plan.round_tokens = std::min(workload_.rank_tokens, micro_batch(plan) + unused / per_token);
  }
  return plan;
}

int64_t MemoryModel::rounds(const MemoryPlan& plan) const {
  return divide_up(workload_.rank_tokens, std::max(plan.round_tokens, micro_batch(plan)));
}

std::vector<std::string> MemoryModel::advice(const MemoryPlan& plan) const {
  const MemoryEstimate bytes = estimate(plan);
  std::vector<std::pair<int64_t, std::string>> options;  // with the bytes that each acts on
  const auto offer = [&](bool applies, int64_t size, const char* text) {
    if (applies) options.emplace_back(size, text);
  };
  const bool quantised = std::ranges::any_of(model_.layout().weights(),
                                             [](const Weight& weight) { return weight.format.quantised(); });
  offer(true, bytes.base, plan.shard_size < hardware_.ranks ? "parallel.shard_size=all" : "more ranks");
  offer(!quantised, bytes.base, "model.storage=fp8_e4m3 or nf4");
  offer(!plan.recompute, bytes.activations, "train.recompute=true");
  offer(!plan.offload && hardware_.device != at::kCPU, bytes.activations, "train.offload_activations=true");
  offer(true, bytes.activations + bytes.scratch,
        plan.micro_batch_tokens > workload_.longest_example ? "a lower train.micro_batch_tokens"
                                                            : "a lower data.max_length");
  offer(!config_.parallel.shard_optimizer && hardware_.ranks > 1, bytes.moments,
        "parallel.shard_optimizer=true");
  offer(config_.optimizer.name == OptimizerName::adamw, bytes.moments, "optimizer.name=adamw_8bit");
  offer(true, bytes.adapter + bytes.gradients, "a lower adapter.r, or fewer targets");
  std::ranges::stable_sort(options, std::greater(), &std::pair<int64_t, std::string>::first);

  std::vector<std::string> advice;
  for (auto& [size, text] : options) {
    if (size >= bytes.total() / 20) advice.push_back(std::move(text));
  }
  return advice;
}

}  // namespace upcast
