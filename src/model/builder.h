// What modules declare themselves to while a model is built: frozen weights go into the layout, and trainable
// ones into each adapter set that selects them.
#pragma once

#include <deque>
#include <functional>

#include "src/model/layer_facts.h"
#include "src/model/spec.h"
#include "src/model/stage.h"

namespace upcast {

struct Builder {
  const ModelSpec& spec;
  BaseLayout& layout;
  std::deque<AdapterSet>& sets;
  LayerFacts facts;
  int unit = 0;                                 // where frozen weights go
  std::vector<const ExpertHost*> expert_hosts;  // of the stage that is being built

  // The key in a set's file under which it trains a copy of the weight. Empty if it leaves it frozen.
  using KeyOfCopy = std::function<std::string(AdapterSet& set)>;

  ModuleWeight frozen(WeightRequest request);
  ModuleWeight trainable(WeightRequest request, bool decays, const KeyOfCopy& key_of);
  // Trained by the sets whose modules_to_save say so.
  ModuleWeight weight(const std::string& module, WeightRequest request, bool decays);
  // Trained by the sets whose modules_to_save or adapter.bias say so.
  ModuleWeight bias(const std::string& module, int64_t size, const PerSet<bool>& adapted = {});

  // A parameter that is not called weight or bias, by its full name. Trained with the module that holds it.
  ModuleWeight parameter(const std::string& name, std::vector<int64_t> shape);
  // A tensor that never trains. PEFT stores it with a copy of the module that holds it, under `name`.
  ModuleWeight buffer(const std::string& name, const WeightRequest& request);

  // Adds a weight to the unit. One that every set replaces with a copy is not loaded.
  WeightId add(WeightRequest request, const PerSet<const Parameter*>& copies);
  // Starts a parameter as a copy of a base weight.
  Initialiser copy_of(WeightRequest request) const;
};

}  // namespace upcast
