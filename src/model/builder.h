// What modules declare themselves to while a model is built: frozen weights go into the layout, trainable
// ones into the adapter, and each change to a weight into the list that a merge applies.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "src/adapter/adapter.h"
#include "src/merge/merge.h"
#include "src/model/spec.h"
#include "src/model/stage.h"

namespace upcast {

// Edits refer to parameters' values, which exist only later.
using EditRecipe = std::function<WeightEdit()>;

struct Builder {
  const ModelSpec& spec;
  BaseLayout& layout;
  Adapter& adapter;

  std::vector<EditRecipe> edits;
  // Frozen tensors that PEFT expects in the adapter's file, by key, because they lie in a saved module.
  std::map<std::string, WeightRequest> saved_buffers;
  // Those of adapter.lora_bias that a merge can add to a bias of the base.
  std::set<const Parameter*> mergeable_biases;
  int unit = 0;  // where frozen weights go
  int64_t expert_layers = 0;
  bool position_bias_trains = false;  // in the stack being built

  ModuleWeight frozen(WeightRequest request);
  // A trainable copy, under `key` in the adapter's file.
  ModuleWeight trained(WeightRequest request, std::string key, bool decays);
  // Trained if modules_to_save says so.
  ModuleWeight weight(const std::string& module, WeightRequest request, bool decays);
  // Trained if modules_to_save or adapter.bias says so.
  ModuleWeight bias(const std::string& module, int64_t size, bool adapted);

  // Starts a parameter as a copy of a base weight.
  Initialiser copy_of(WeightRequest request) const;
};

}  // namespace upcast
