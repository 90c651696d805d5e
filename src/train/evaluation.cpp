#include "src/train/evaluation.h"

#include <fmt/format.h>

#include <cmath>

#include "src/data/batch_plan.h"
#include "src/engine/memory_check.h"
#include "src/engine/nan_report.h"

namespace upcast {

std::vector<Evaluation> evaluate(Engine& engine, const Objective& objective, const TokenStore& store,
                                 int64_t batch_size, bool updated) {
  const BatchPlan plan(store.size(), batch_size, Order());
  BatchCounts counts;
  std::vector<Sums> sums(engine.model().adapters().size());
  for (int64_t step = 1; step <= plan.steps_per_epoch(); ++step) {
    const PackedBatch batch = engine.pack(store, plan.batch(step));
    std::vector<Task> tasks;
    for (const AdapterSet& set : engine.model().adapters()) tasks.push_back({&batch, &set, &objective});
    const Walk walk{.activity = fmt::format("evaluation batch {}", step)};
    const WalkResult result = engine.run(tasks, walk);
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

std::vector<Evaluation> evaluate_model(const Platform& platform, const Config& config, const Model& model,
                                       const Objective& objective, const TokenStore& store,
                                       const std::function<bool()>& should_stop) {
  const int64_t batch_size = std::max<int64_t>(config.train.global_batch_size, platform.job.size());
  const Workload workload =
      workload_of(std::array{&store}, batch_size, platform.job.size(), /*training=*/false);
  check_memory(model, config, platform.hardware(), workload, std::array{&store});
  const MemoryPlan plan = MemoryModel(model, config, platform.hardware(), workload).choose();
  dist::Mesh mesh = make_mesh(platform, plan);
  FrozenBase base = load_base(platform, mesh, model, plan);
  Engine engine(platform, model, plan, base);
  engine.should_stop = should_stop;
  return evaluate(engine, objective, store, batch_size, /*updated=*/false);
}

}  // namespace upcast
