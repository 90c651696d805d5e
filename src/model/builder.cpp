#include "src/model/builder.h"

namespace upcast {

ModuleWeight Builder::frozen(WeightRequest request) {
  return {layout.add(unit, std::move(request))};
}

Initialiser Builder::copy_of(WeightRequest request) const {
  return [base = &layout, request = std::move(request)](const at::Tensor& values, const at::Generator&) {
    values.copy_(base->read(request));
  };
}

ModuleWeight Builder::trained(WeightRequest request, std::string key, bool decays) {
  // PEFT trains the biases of adapted modules, but leaves them out of its file.
  const bool may_be_absent = key.ends_with(".base_layer.bias") ||
                             (key.ends_with(".bias") && adapter.config.type == AdapterType::oft);
  const Parameter* parameter = &adapter.parameters.add({.name = std::move(key),
                                                        .shape = request.part_shape(),
                                                        .initialise = copy_of(request),
                                                        .decays = decays,
                                                        .may_be_absent = may_be_absent});
  const WeightId id = layout.add_replaced(std::move(request));
  edits.emplace_back([=] { return WeightEdit{.weight = id, .replacement = parameter->value}; });
  return {id, parameter};
}

ModuleWeight Builder::weight(const std::string& module, WeightRequest request, bool decays) {
  if (!adapter.targets.saves(module)) return frozen(std::move(request));
  return trained(std::move(request), module + ".weight", decays);
}

ModuleWeight Builder::bias(const std::string& module, int64_t size, bool adapted) {
  WeightRequest request{.name = module + ".bias", .shape = {size}};
  const TrainedBias policy = adapter.config.bias;
  if (adapter.targets.saves(module) || policy == TrainedBias::all ||
      (adapted && policy == TrainedBias::adapted_only)) {
    return trained(std::move(request), module + (adapted ? ".base_layer.bias" : ".bias"), /*decays=*/false);
  }
  return frozen(std::move(request));
}

}  // namespace upcast
