#include "src/train/overview.h"

#include <fmt/ranges.h>

#include <ranges>

#include "src/engine/precision.h"
#include "src/support/log.h"

namespace upcast {

Json precision_table(const Model& model, const Config& config, kernels::Compute compute,
                     const MemoryEstimate& bytes) {
  // The format with the most bytes comes first.
  std::multimap<int64_t, std::string, std::greater<>> by_size;
  for (const auto& [format, size] : model.layout().bytes_by_format()) by_size.emplace(size, format);

  Json table = Json::array();
  const auto add = [&](const char* part, std::string_view dtype, int64_t size) {
    table.push_back({{"part", part}, {"dtype", dtype}, {"bytes_per_rank", size}});
  };
  add("base", fmt::format("{}", fmt::join(std::views::values(by_size), "+")),
      bytes.base + bytes.gather_buffers);
  add("adapter", precision_name(trainable_dtype(model)), bytes.adapter);
  add("gradients", "fp32", bytes.gradients);
  add("moments", config.optimizer.name == OptimizerName::adamw ? "fp32" : "8-bit", bytes.moments);
  add("compute", compute_name(compute), bytes.activations + bytes.scratch);
  return table;
}

void print_precision_table(const Json& table) {
  info("  {:<10} {:<14} {:>10}", "", "dtype", "per rank");
  for (const Json& row : table) {
    info("  {:<10} {:<14} {:>10}{}", row["part"].get<std::string>(), row["dtype"].get<std::string>(),
         human_bytes(row["bytes_per_rank"]), row["part"] == "compute" ? " (activations, estimated)" : "");
  }
}

std::string describe(const MemoryPlan& plan) {
  return fmt::format("{}; micro-batches of up to {} tokens, {} recomputation{}",
                     plan.shard_size == 1
                         ? "Each rank holds the whole base"
                         : fmt::format("{} ranks share each copy of the base", plan.shard_size),
                     plan.micro_batch_tokens, plan.recompute ? "with" : "without",
                     plan.recompute && plan.offload ? " from inputs in host memory" : "");
}

}  // namespace upcast
