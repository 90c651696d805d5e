#include "src/run/decomposed_start.h"

#include <algorithm>

#include "dist/together.h"
#include "src/support/error.h"
#include "src/support/log.h"
#include "src/train/parameter_values.h"
#include "src/train/stop_request.h"

namespace upcast {
namespace {

// Each module goes to the rank that has the least work so far.
std::vector<const LoraModule*> own_modules(const dist::Job& job, const AdapterSet& set) {
  std::vector<int64_t> work(job.size());
  std::vector<const LoraModule*> own;
  for (const LoraModule& lora : set.loras) {
    const auto least = std::ranges::min_element(work);
    const std::vector<int64_t>& shape = lora.weight.value().shape;
    *least += shape[0] * shape[1] * std::min(shape[0], shape[1]);
    if (least - work.begin() == job.rank()) own.push_back(&lora);
  }
  return own;
}

// All that decides the decompositions, and which rank makes each.
std::string recipe_of(const Config& config, const Model& model) {
  return fmt::format("{} {} {} {} {}", model.layout().source().folder().string(),
                     choice_name(config.model.storage), adapter_settings(config.adapter).dump(),
                     config.adapter.autocast_adapter_dtype, config.train.seed);
}

NamedTensors decompose_share(const Platform& platform, const Config& config, const Model& model) {
  const AdapterSet& set = model.adapter();
  info("Decomposing {} weights for {}, on {} rank(s)", set.loras.size(),
       choice_name(set.config.init_lora_weights), platform.job.size());
  NamedTensors share;
  const dist::Job::LongWork patience(platform.job, "decomposing the base's weights");
  dist::together(platform.job, [&] {
    for (const LoraModule* lora : own_modules(platform.job, set)) {
      // Under a time limit that is too short for this, the job could requeue for ever.
      if (const auto reason = stop_reason(config, /*watches_output=*/false, /*watches_time=*/false))
        throw StoppedError("stopped for {}, before the first step. The same command starts again", *reason);
      const auto [start, shift] = decompose(set, *lora, model.layout(), *platform.kernels, platform.device(),
                                            static_cast<uint64_t>(config.train.seed));
      share.insert({{lora->a->name, start.a},
                    {lora->b->name, start.b},
                    {lora->a->name + kShiftEnding, shift.a},
                    {lora->b->name + kShiftEnding, shift.b}});
    }
    return "";
  });
  return share;
}

at::Tensor if_in(const NamedTensors& share, const Parameter& parameter) {
  return share.contains(parameter.name) ? share.at(parameter.name) : at::Tensor();
}

}  // namespace

NamedTensors start_decomposed(const Platform& platform, const Config& config, const Model& model,
                              KnownStarts& known) {
  const std::string recipe = recipe_of(config, model);
  if (!known.contains(recipe)) known[recipe] = decompose_share(platform, config, model);
  const NamedTensors& share = known.at(recipe);

  std::set<const Parameter*> factors;
  for (const LoraModule& lora : model.adapter().loras) factors.insert({lora.a, lora.b});
  set_parameters(platform, model.adapter().parameters, [&](const Parameter& parameter, size_t index) {
    if (factors.contains(&parameter)) return if_in(share, parameter);
    return is_turn_of(platform.job, index)
               ? starting_values(parameter, static_cast<uint64_t>(config.train.seed))
               : at::Tensor();
  });
  return share;
}

void load_shifts(const Platform& platform, const ChosenAdapter& chosen, const NamedTensors& share,
                 const BuiltModel& built) {
  if (!built.shifts) return;
  const AdapterSet& set = built.model->adapter();
  Parameters factors;
  for (const LoraModule& lora : set.loras) {
    for (const Parameter* factor : {lora.a, lora.b})
      factors.add({.name = factor->name + kShiftEnding, .shape = factor->shape});
  }
  factors.allocate(platform.device(), at::kFloat, at::kFloat);
  if (chosen.checkpoint) {
    set_parameters(platform, factors, *chosen.checkpoint, chosen.share, kShiftGroup);
  } else {
    set_parameters(platform, factors, [&](const Parameter& factor, size_t index) {
      if (!chosen.tensors) return if_in(share, factor);
      return is_turn_of(platform.job, index) ? chosen.tensors->values(factor, /*seed=*/0) : at::Tensor();
    });
  }
  for (size_t i = 0; i < set.loras.size(); ++i) {
    const Factors own{factors.all()[2 * i].value.cpu(), factors.all()[2 * i + 1].value.cpu()};
    built.shifts->at(set.loras[i].weight.value().name) = shift_by(own, set, set.loras[i]);
  }
}

std::vector<SavedTensor> saved_shifts(const Model& model) {
  std::vector<SavedTensor> tensors;
  for (const auto& [name, values] : shift_factors(model.adapter(), model.layout().source()))
    tensors.push_back({std::string(kShiftGroup) + name, values});
  return tensors;
}

}  // namespace upcast
