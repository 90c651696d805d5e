#include "src/train/evaluation.h"

#include <fmt/format.h>

#include <cmath>

#include "src/data/batching.h"
#include "src/engine/memory_check.h"
#include "src/engine/nan_report.h"

namespace upcast {
namespace {

// What one adapter set has added up over some batches.
struct Total {
  Sums sums;
  BatchCounts counts;

  void add(const Sums& more, const BatchCounts& more_counts) {
    for (const auto& [name, value] : more) sums[name] += value;
    counts = counts + more_counts;
  }
  Evaluation under(const Objective& objective) const {
    return {sums.at(kLoss) / objective.denominator(counts),
            objective.metrics(sums, counts, /*evaluates=*/true), counts};
  }
};

Evaluation over_all_sources(const std::vector<Total>& totals, const TaskRunner& data) {
  Total whole;
  for (const Total& total : totals) whole.add(total.sums, total.counts);
  Evaluation evaluation = whole.under(data.objective());
  for (size_t source = 0; source < totals.size(); ++source) {
    const std::string& name = data.store().sources()[source].name;
    if (name.empty()) continue;
    const Evaluation own = totals[source].under(data.objective());
    evaluation.metrics.emplace_back(name + "_loss", own.loss);
    for (const auto& [metric, value] : own.metrics)
      evaluation.metrics.emplace_back(fmt::format("{}_{}", name, metric), value);
  }
  return evaluation;
}

}  // namespace

std::vector<Evaluation> evaluate(Engine& engine, TaskRunner& data, bool updated) {
  const std::vector<ExampleIndices> batches = data.first_epoch();
  const TokenStore& store = data.store();
  std::vector totals(engine.sets().size(), std::vector<Total>(store.sources().size()));
  for (size_t step = 1; step <= batches.size(); ++step) {
    const PackedBatch batch = engine.pack(store, batches[step - 1]);
    std::vector<Task> tasks;
    for (const AdapterSet* set : engine.sets()) tasks.push_back({&batch, set, &data.objective()});
    const Walk walk{.activity = fmt::format("evaluation batch {}", step)};
    const WalkResult result = data.run(engine, tasks, walk, updated);
    for (size_t i = 0; i < tasks.size(); ++i) {
      if (!std::isfinite(result.tasks[i].loss)) report_failure(engine, store, tasks[i], walk, updated);
      totals[i][store.source_of(batch.examples.front())].add(result.tasks[i].sums, batch.counts);
    }
    if (result.stop_requested && step < batches.size()) return {};
  }

  std::vector<Evaluation> evaluations;
  evaluations.reserve(totals.size());
  for (const std::vector<Total>& own : totals) evaluations.push_back(over_all_sources(own, data));
  return evaluations;
}

TaskRunner evaluation_data(const Platform& platform, const Config& config, const Objective& objective,
                           const StoreRef& store) {
  BatchSize size = batch_size(config);
  if (objective.sums_values() && !size.in_tokens)
    size.most = std::max<int64_t>(size.most, platform.job.size());
  return {store, objective, size};
}

int expert_size_to_evaluate(const Platform& platform, const Config& config, const Model& model,
                            const std::optional<StoreRef>& data) {
  Workload workload{.longest_example = 1, .rank_tokens = 1, .training = false};
  if (data) {
    const TokenStore store(*data);
    workload = workload_of(std::array{&store}, batch_size(config), platform.job.size(),
                           /*training=*/false, model.facts().can_share_prompts);
  }
  return choose_expert_size(model, config, platform.hardware(), workload);
}

std::vector<Evaluation> evaluate_model(const Platform& platform, const Config& config, const Model& model,
                                       TaskRunner& data, const std::function<bool()>& should_stop) {
  const TokenStore& store = data.store();
  const Workload workload = workload_of(std::array{&store}, data.batch_size(), platform.job.size(),
                                        /*training=*/false, model.facts().can_share_prompts);
  check_memory(model, config, platform.hardware(), workload, std::array{&store});
  Walker walker(platform, model, MemoryModel(model, config, platform.hardware(), workload).choose());
  Engine engine(walker);
  engine.should_stop = should_stop;
  return evaluate(engine, data, /*updated=*/false);
}

}  // namespace upcast
