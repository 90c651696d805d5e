#include "src/train/overview.h"

#include <fmt/ranges.h>

#include <ranges>

#include "src/data/batching.h"
#include "src/engine/precision.h"
#include "src/support/log.h"

namespace upcast {
namespace {

Json precision_summary(const Model& model, const Config& config, kernels::Compute compute,
                       const MemoryEstimate& bytes) {
  // The format with the most bytes comes first.
  std::multimap<int64_t, std::string, std::greater<>> by_size;
  for (const auto& [format, size] : model.layout().bytes_by_format()) by_size.emplace(size, format);

  Json rows = Json::array();
  const auto add = [&](const char* part, std::string_view dtype, int64_t size) {
    rows.push_back({{"part", part}, {"dtype", dtype}, {"bytes_per_rank", size}});
  };
  add("base", fmt::format("{}", fmt::join(std::views::values(by_size), "+")),
      bytes.base + bytes.gather_buffers);
  add("adapter", precision_name(model.trainable_dtype(model.adapter())), bytes.adapter);
  add("gradients", "fp32", bytes.gradients);
  add("moments", config.optimizer.name == OptimizerName::adamw ? "fp32" : "8-bit", bytes.moments);
  add("compute", compute_name(compute), bytes.activations + bytes.scratch);
  return rows;
}

void print_precision_summary(const Json& rows) {
  info("  {:<10} {:<14} {:>10}", "", "dtype", "per rank");
  for (const Json& row : rows) {
    info("  {:<10} {:<14} {:>10}{}", row["part"].get<std::string>(), row["dtype"].get<std::string>(),
         human_bytes(row["bytes_per_rank"]), row["part"] == "compute" ? " (activations, estimated)" : "");
  }
}

}  // namespace

Workload training_workload(const Hardware& hardware, const Config& config, const Model& model,
                           Stores stores) {
  return workload_of(stores, batch_size(config), hardware.ranks, /*training=*/true,
                     model.facts().can_share_prompts);
}

void announce_training(const Platform& platform, const Config& config, const Model& model, Stores stores,
                       const Progress& progress) {
  const int ranks = platform.job.size();
  const TokenStore& train = *stores.front();
  if (const int64_t examples = usual_examples(config, train); ranks > examples) {
    warn(
        "there are more ranks ({}) than examples in a batch ({}), so some ranks only hold their share of the "
        "base. A larger {} would use them",
        ranks, examples, batch_key(config));
  }
  if (train.sources().size() > 1) {
    for (const std::string& line : describe_batches(config, train, progress.plan_start)) info("{}", line);
  }
  info("Training {} parameters of a {} model for {} steps, on {} x {}", model.adapter().parameters.count(),
       model.spec().type, progress.total_steps(config), ranks, platform.info.name);
  if (stores.front()->has_pairs() && !model.facts().can_share_prompts) info("{}", kPromptsAreNotShared);
}

TrainingPlan plan_training(const Hardware& hardware, const Config& config, const Model& model,
                           const Workload& workload) {
  const MemoryModel memory(model, config, hardware, workload);
  TrainingPlan plan{memory.choose()};
  if (config.parallel.expert_size > 1 && model.facts().experts.empty())
    info("This model has no experts, so parallel.expert_size has no effect");
  info("{}", describe(plan.memory));
  plan.precision = precision_summary(model, config, hardware.compute, memory.estimate(plan.memory));
  print_precision_summary(plan.precision);
  return plan;
}

// Evaluation keeps no activations, so it can take longer examples.
void check_training_memory(const Hardware& hardware, const Config& config, const Model& model,
                           Stores stores) {
  for (size_t i = 0; i < stores.size(); ++i) {
    const Stores one = stores.subspan(i, 1);
    Workload workload = training_workload(hardware, config, model, one);
    workload.training = i == 0;
    check_memory(model, config, hardware, workload, one);
  }
}

std::string describe(const MemoryPlan& plan) {
  const bool divides = plan.expert_size > 1;
  const char* whole = divides ? "rest" : "base";
  return fmt::format(
      "{}{}; micro-batches of up to {} tokens, {}{} recomputation{}",
      divides ? fmt::format("{} ranks divide each layer's experts among them. ", plan.expert_size) : "",
      plan.shard_size == 1 ? fmt::format("Each rank holds {}", divides ? "all the rest" : "the whole base")
                           : fmt::format("{} ranks share each copy of the {}", plan.shard_size, whole),
      plan.micro_batch_tokens, plan.lanes > 1 ? "two at a time, " : "", plan.recompute ? "with" : "without",
      plan.recompute && plan.offload ? " from inputs in host memory" : "");
}

}  // namespace upcast
