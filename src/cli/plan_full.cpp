#include "src/cli/plan_full.h"

#include "src/engine/memory_plan.h"
#include "src/support/log.h"

namespace upcast {
namespace {

void print_row(const std::string& settings, const Model& model, const Config& config, const Candidate& run) {
  const MemoryModel memory(model, config, run.hardware, run.workload);
  const MemoryPlan plan = memory.choose();
  const MemoryEstimate bytes = memory.estimate(plan);
  std::string limit;
  if (config.adapter.type == AdapterType::full) {
    const int64_t growing = bytes.base + bytes.adapter + bytes.gradients + bytes.moments;
    const int64_t room = std::max<int64_t>(0, run.hardware.usable_bytes() - (bytes.total() - growing));
    const double parameters = static_cast<double>(model.adapter().parameters.count()) *
                              static_cast<double>(room) / static_cast<double>(growing);
    limit = fmt::format(", up to about {:.3g} billion parameters", parameters / 1e9);
  }
  fmt::print("  {:<56} {:>10}  {}{}\n", settings, human_bytes(bytes.total()),
             memory.fits(plan) ? "fits" : "does not fit", limit);
}

}  // namespace

void print_limits_of_full(const Candidate& run) {
  const Model& model = *run.built.model;
  fmt::print(
      "\nadapter.type=full trains {:.3g} billion parameters. Every rank holds all of them{}, with their "
      "gradients. Per rank:\n",
      static_cast<double>(model.adapter().parameters.count()) / 1e9,
      model.facts().experts.empty() ? "" : " but the other ranks' experts");
  Config config = run.config;
  for (const OptimizerName name : {OptimizerName::adamw, OptimizerName::adamw_8bit}) {
    for (const bool shards : {false, true}) {
      if (shards && run.hardware.ranks == 1) continue;
      config.optimizer.name = name;
      config.parallel.shard_optimizer = shards;
      const std::string sharding =
          run.hardware.ranks > 1 ? fmt::format(" parallel.shard_optimizer={}", shards) : "";
      print_row(fmt::format("optimizer.name={}{}", choice_name(name), sharding), model, config, run);
    }
  }

  config = run.config;
  config.adapter = {};
  const Model lora(run.base.source, config.model.storage,
                   with_reference({config.adapter, run.built.vocabulary}, run.built.reference));
  print_row("adapter.type=lora", lora, config, run);
}

}  // namespace upcast
