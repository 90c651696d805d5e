#include "src/model/builder.h"

namespace upcast {

ModuleWeight Builder::frozen(WeightRequest request) {
  return {layout.add(unit, std::move(request))};
}

WeightId Builder::add(WeightRequest request, const PerSet<const Parameter*>& copies) {
  const bool is_read =
      std::ranges::any_of(sets, [&](const AdapterSet& set) { return copies[set] == nullptr; });
  return is_read ? layout.add(unit, std::move(request)) : layout.add_replaced(std::move(request));
}

Initialiser Builder::copy_of(WeightRequest request) const {
  return [base = &layout, request = std::move(request)](const at::Tensor& values, const at::Generator&) {
    values.copy_(base->read(request));
  };
}

ModuleWeight Builder::trainable(WeightRequest request, bool decays, const KeyOfCopy& key_of) {
  ModuleWeight weight;
  for (AdapterSet& set : sets) {
    std::string key = key_of(set);
    if (key.empty()) continue;
    // PEFT trains the biases of adapted modules, but leaves them out of its file. Its newer releases also
    // save fewer modules for the same modules_to_save.
    const bool may_be_absent = key.ends_with(".base_layer.bias") ||
                               (key.ends_with(".bias") && set.config.type == AdapterType::oft) ||
                               set.targets.saves_loosely(parent_name(key));
    weight.copies.put(set, &set.parameters.add({.name = std::move(key),
                                                .shape = request.part_shape(),
                                                .initialise = copy_of(request),
                                                .decays = decays,
                                                .may_be_absent = may_be_absent}));
  }
  weight.id = add(std::move(request), weight.copies);
  for (AdapterSet& set : sets) {
    if (const Parameter* copy = weight.copies[set])
      set.edits.emplace_back(
          [id = weight.id, copy] { return WeightEdit{.weight = id, .replacement = copy->value}; });
  }
  return weight;
}

ModuleWeight Builder::weight(const std::string& module, WeightRequest request, bool decays) {
  return trainable(std::move(request), decays,
                   [&](AdapterSet& set) { return set.targets.saves(module) ? module + ".weight" : ""; });
}

ModuleWeight Builder::bias(const std::string& module, int64_t size, const PerSet<bool>& adapted) {
  return trainable({.name = module + ".bias", .shape = {size}}, /*decays=*/false, [&](AdapterSet& set) {
    const TrainedBias policy = set.config.bias;
    const bool trains = set.targets.saves(module) || policy == TrainedBias::all ||
                        (adapted[set] && policy == TrainedBias::adapted_only);
    return trains ? module + (adapted[set] ? ".base_layer.bias" : ".bias") : "";
  });
}

ModuleWeight Builder::parameter(const std::string& name, std::vector<int64_t> shape) {
  // As in transformers' Trainer, whatever has "bias" in its name does not decay.
  return trainable({.name = name, .shape = std::move(shape)}, /*decays=*/!name.ends_with("bias"),
                   [&](AdapterSet& set) { return set.targets.saves(parent_name(name)) ? name : ""; });
}

ModuleWeight Builder::buffer(const std::string& name, const WeightRequest& request) {
  for (AdapterSet& set : sets) {
    if (set.targets.saves(parent_name(name))) set.saved_buffers[name] = request;
  }
  return frozen(request);
}

}  // namespace upcast
