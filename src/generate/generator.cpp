#include "src/generate/generator.h"

#include <algorithm>

#include "dist/numbers.h"
#include "kernels/random.h"
#include "kernels/ranges.h"
#include "src/generate/memory.h"
#include "src/generate/stepper.h"
#include "src/support/json.h"

namespace upcast {
namespace {

kernels::Sampling sampling_of(const GenerateConfig& config) {
  return {static_cast<float>(config.temperature), config.top_k, static_cast<float>(config.top_p),
          static_cast<float>(config.min_p)};
}

}  // namespace

std::vector<Ids> share_prompts(dist::Job& job, std::span<const Ids> on_rank_zero) {
  std::string bytes;
  Json::to_cbor(Json(std::vector(on_rank_zero.begin(), on_rank_zero.end())), bytes);
  return Json::from_cbor(job.broadcast(bytes));
}

std::vector<Answer> Generator::answer(const AdapterSet& set, std::span<const Ids> prompts,
                                      int64_t first_index) const {
  if (prompts.empty()) return {};
  const Platform& platform = walker.platform;
  const Model& model = walker.model;
  dist::Job& job = platform.job;
  platform.check_generation(model.facts().mixer_kinds);
  const Demand demand = demand_of(model.spec(), prompts, endings);
  const int64_t slots =
      GenerationMemory(model, config, platform.hardware(), demand).slots(walker.plan, beside_training);
  const auto activations =
      at::TensorOptions(platform.device()).dtype(kernels::activation_dtype(platform.compute));
  Stepper stepper(walker, set, make_caches(model.facts(), demand.limits, slots, activations),
                  sampling_of(config.generate));
  Scheduler scheduler(model.spec(), prompts, endings, job.size(), slots, walker.plan.micro_batch_tokens);

  for (std::vector<Step> steps = scheduler.next(); !steps.empty(); steps = scheduler.next()) {
    const kernels::Range range(kernels::kStepRange);
    const Step& mine = steps[job.rank()];
    std::vector<int64_t> keys(mine.size());
    for (size_t row = 0; row < keys.size(); ++row) {
      const uint64_t of_prompt = kernels::random_bits(config.generate.seed, first_index + mine[row]);
      keys[row] =
          static_cast<int64_t>(kernels::random_bits(of_prompt, scheduler.answers()[mine[row]].ids.size()));
    }
    std::vector<int64_t> report = stepper.run(steps, keys);
    report.push_back(should_stop && should_stop());

    const std::vector<std::vector<int64_t>> reports = dist::all_gather_numbers(job, report);
    for (size_t rank = 0; rank < steps.size(); ++rank) {
      for (size_t row = 0; row < steps[rank].size(); ++row)
        scheduler.record(steps[rank][row], reports[rank][row]);
    }
    if (after_step) after_step(scheduler.answers());
    if (std::ranges::any_of(reports, [](const auto& each) { return each.back() != 0; })) break;
  }
  return scheduler.answers();
}

}  // namespace upcast
