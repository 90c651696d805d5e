// An adapter set is everything that one run trains on a base: its settings, the modules that they select, and
// the parameters of those. A model fills its sets while it is built, and each pass applies one of them.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "src/adapter/parameters.h"
#include "src/adapter/targets.h"
#include "src/base/weight_edit.h"
#include "src/config/config.h"

namespace upcast {

// Settings that select nothing. A pass under such a set computes the base model.
inline AdapterConfig no_adapter() {
  return {.target_modules = {}};
}

struct LoraModule {
  std::string target;  // what rank_pattern and alpha_pattern match
  const Parameter* a = nullptr;
  const Parameter* b = nullptr;
  const Parameter* bias = nullptr;
  std::optional<WeightRequest> weight;  // of a linear module
};

struct AdapterSet {
  AdapterSet(const AdapterConfig& settings, size_t place)
      : config(settings), targets(settings), index(place) {}
  AdapterSet(const AdapterSet&) = delete;
  AdapterSet& operator=(const AdapterSet&) = delete;

  bool plain_lora() const { return config.type == AdapterType::lora && !config.use_dora; }

  AdapterConfig config;
  Targets targets;
  size_t index;               // its position among the model's adapter sets
  bool is_reference = false;  // it never trains, and its passes only accompany those of the others
  bool scores = false;        // it has a score head in place of the language-model head
  Parameters parameters;
  std::vector<LoraModule> loras;  // every LoRA A/B pair in `parameters`
  int64_t widest_rank = 0;        // the largest sum of the LoRA ranks of one fused projection

  // The weight edits that a merge applies. They are built lazily, because the parameters have no values yet
  // when the model is built.
  std::vector<std::function<WeightEdit()>> edits;
  // The parameters of adapter.lora_bias that a merge can add to a bias of the base.
  std::set<const Parameter*> mergeable_biases;
  // Frozen tensors that lie in a module of modules_to_save, by their key in the adapter's file.
  std::map<std::string, WeightRequest> saved_buffers;
};

// What each adapter set attaches to one module. A set that has attached nothing finds a default T.
template <class T>
class PerSet {
 public:
  PerSet() = default;
  PerSet(const AdapterSet& set, T value) { put(set, std::move(value)); }

  void put(const AdapterSet& set, T value) {
    if (slots_.size() <= set.index) slots_.resize(set.index + 1);
    slots_[set.index].value = std::move(value);
  }

  const T& operator[](const AdapterSet& set) const {
    static const T kNothing{};
    return set.index < slots_.size() ? slots_[set.index].value : kNothing;
  }

 private:
  struct Slot {  // avoids vector<bool>, which cannot return references
    T value{};
  };
  std::vector<Slot> slots_;
};

// A linear module, as an adapter set sees it.
struct LinearShape {
  std::string module;
  std::string target;  // what rank_pattern and alpha_pattern match: the module, or its targeted parameter
  int64_t in = 0;
  int64_t out = 0;
  bool adapted = false;                     // whether the set's targets select it
  std::function<at::Tensor()> read_weight;  // fp32 [out, in] on the host, for starting values
  std::optional<WeightRequest> weight;      // unset for experts
};

}  // namespace upcast
