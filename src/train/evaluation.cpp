#include "src/train/evaluation.h"

#include <fmt/format.h>

#include <cmath>

#include "src/train/memory_check.h"
#include "src/train/nan_report.h"

namespace upcast {

std::optional<Evaluation> evaluate(Engine& engine, const TokenStore& store, int64_t batch_size,
                                   bool updated) {
  const BatchPlan plan(store.size(), batch_size, Order());
  Evaluation evaluation;
  for (int64_t step = 1; step <= plan.steps_per_epoch(); ++step) {
    const StagedBatch batch = engine.stage(store, plan.batch(step));
    const Walk walk{.activity = fmt::format("evaluation batch {}", step)};
    const BatchResult result = engine.run(batch, walk);
    if (!std::isfinite(result.loss)) report_failure(engine, store, batch, walk, updated);
    if (result.stop_requested && step < plan.steps_per_epoch()) return std::nullopt;
    evaluation.loss += result.loss;
    evaluation.accuracy += static_cast<double>(result.correct);
    evaluation.tokens += batch.supervised;
  }
  evaluation.loss /= static_cast<double>(evaluation.tokens);
  evaluation.accuracy /= static_cast<double>(evaluation.tokens);
  return evaluation;
}

std::optional<Evaluation> evaluate_model(const Platform& platform, const Config& config, const Model& model,
                                         const TokenStore& store, const std::function<bool()>& should_stop) {
  const int64_t batch_size = std::max<int64_t>(config.train.global_batch_size, platform.job.size());
  const Workload workload =
      workload_of(std::array{&store}, batch_size, platform.job.size(), /*training=*/false);
  check_memory(model, config, hardware_of(platform), workload, std::array{&store});
  Engine engine(platform, model, MemoryModel(model, config, hardware_of(platform), workload).choose());
  engine.should_stop = should_stop;
  return evaluate(engine, store, batch_size, /*updated=*/false);
}

}  // namespace upcast
