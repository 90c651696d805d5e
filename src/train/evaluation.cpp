#include "src/train/evaluation.h"

#include <fmt/format.h>

#include <cmath>

#include "src/train/memory_check.h"
#include "src/train/nan_report.h"

namespace upcast {

std::optional<Evaluation> evaluate(Engine& engine, const TokenStore& store,
                                   std::span<const int64_t> stop_tokens, int64_t batch_size, bool updated) {
  const BatchPlan plan(store.size(), batch_size, Order());
  const at::Tensor stops =
      stop_tokens.empty() ? at::Tensor() : stage_on(engine.platform().device(), stop_tokens);
  Evaluation evaluation;
  int64_t ends = 0;
  int64_t correct_ends = 0;
  for (int64_t step = 1; step <= plan.steps_per_epoch(); ++step) {
    const StagedBatch batch = engine.stage(store, plan.batch(step));
    const Walk walk{.activity = fmt::format("evaluation batch {}", step), .stop_tokens = stops};
    const BatchResult result = engine.run(batch, walk);
    if (!std::isfinite(result.loss)) report_failure(engine, store, batch, walk, updated);
    if (result.stop_requested && step < plan.steps_per_epoch()) return std::nullopt;
    evaluation.loss += result.loss;
    evaluation.accuracy += static_cast<double>(result.correct);
    evaluation.tokens += batch.supervised;
    ends += result.ends;
    correct_ends += result.correct_ends;
  }
  if (ends > 0) evaluation.end_accuracy = static_cast<double>(correct_ends) / static_cast<double>(ends);
  evaluation.loss /= static_cast<double>(evaluation.tokens);
  evaluation.accuracy /= static_cast<double>(evaluation.tokens);
  return evaluation;
}

std::optional<Evaluation> evaluate_model(const Platform& platform, const Config& config, const Model& model,
                                         const TokenStore& store, std::span<const int64_t> stop_tokens,
                                         const std::function<bool()>& should_stop) {
  const int64_t batch_size = std::max<int64_t>(config.train.global_batch_size, platform.job.size());
  const Workload workload =
      workload_of(std::array{&store}, batch_size, platform.job.size(), /*training=*/false);
  check_memory(model, config, hardware_of(platform), workload, std::array{&store});
  Engine engine(platform, model, MemoryModel(model, config, hardware_of(platform), workload).choose());
  engine.should_stop = should_stop;
  return evaluate(engine, store, stop_tokens, batch_size, /*updated=*/false);
}

}  // namespace upcast
