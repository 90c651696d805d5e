#include "src/train/evaluation.h"

#include <fmt/format.h>

#include <cmath>

#include "src/engine/memory_check.h"
#include "src/engine/nan_report.h"

namespace upcast {

std::vector<Evaluation> evaluate(Engine& engine, TaskRunner& data, bool updated) {
  const BatchPlan& plan = data.first_epoch();
  const Objective& objective = data.objective();
  const TokenStore& store = data.store();
  BatchCounts counts;
  std::vector<Sums> sums;
  for (int64_t step = 1; step <= plan.steps_per_epoch(); ++step) {
    const PackedBatch batch = engine.pack(store, plan.batch(step));
    std::vector<Task> tasks;
    for (const AdapterSet* set : engine.sets()) tasks.push_back({&batch, set, &objective});
    sums.resize(tasks.size());
    const Walk walk{.activity = fmt::format("evaluation batch {}", step)};
    const WalkResult result = data.run(engine, tasks, walk, updated);
    for (size_t i = 0; i < tasks.size(); ++i) {
      if (!std::isfinite(result.tasks[i].loss)) report_failure(engine, store, tasks[i], walk, updated);
      for (const auto& [name, value] : result.tasks[i].sums) sums[i][name] += value;
    }
    if (result.stop_requested && step < plan.steps_per_epoch()) return {};
    counts = counts + batch.counts;
  }

  std::vector<Evaluation> evaluations;
  evaluations.reserve(sums.size());
  for (const Sums& own : sums) {
    evaluations.push_back({own.at(kLoss) / objective.denominator(counts),
                           objective.metrics(own, counts, /*evaluates=*/true), counts});
  }
  return evaluations;
}

TaskRunner evaluation_data(const Platform& platform, const Config& config, const Objective& objective,
                           const StoreRef& store) {
  const int64_t ranks = objective.sums_values() ? platform.job.size() : 1;
  return {store, objective, std::max(config.train.global_batch_size, ranks)};
}

int expert_size_to_evaluate(const Platform& platform, const Config& config, const Model& model,
                            const std::optional<StoreRef>& data) {
  Workload workload{.longest_example = 1, .rank_tokens = 1, .training = false};
  if (data) {
    const TokenStore store(*data);
    workload = workload_of(std::array{&store}, config.train.global_batch_size, platform.job.size(),
                           /*training=*/false, model.facts().can_share_prompts);
  }
  return choose_expert_size(model, config, platform.hardware(), workload);
}

std::vector<Evaluation> evaluate_model(const Platform& platform, const Config& config, const Model& model,
                                       TaskRunner& data, const std::function<bool()>& should_stop) {
  const TokenStore& store = data.store();
  const Workload workload =
      workload_of(std::array{&store}, std::ssize(data.first_epoch().batch(1)), platform.job.size(),
                  /*training=*/false, model.facts().can_share_prompts);
  check_memory(model, config, platform.hardware(), workload, std::array{&store});
  Walker walker(platform, model, MemoryModel(model, config, platform.hardware(), workload).choose());
  Engine engine(walker);
  engine.should_stop = should_stop;
  return evaluate(engine, data, /*updated=*/false);
}

}  // namespace upcast
