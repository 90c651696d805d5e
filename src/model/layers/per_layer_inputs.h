// Gemma 4's per-layer inputs (PerLayerInputsSpec): the stages that make them, and the branch that reads one.
#pragma once

#include "src/model/layers/branch.h"

namespace upcast {

// The rows of the table that one unit holds. Throws InputError if the tokens do not all have a row, or if an
// adapter would train the table.
std::vector<WeightRequest> per_layer_slices(Builder& builder, const StackSpec& stack, int64_t tokens);
// Looks the tokens up in one of those, which it declares in the builder's unit.
std::unique_ptr<Stage> make_per_layer_lookup(Builder& builder, const WeightRequest& slice);
// After every lookup, and while the residual stream still is the embedding.
std::unique_ptr<Stage> make_per_layer_inputs(Builder& builder, const StackSpec& stack);

// projection(activation(gate x) * this block's input)
struct PerLayerGateSpec {
  std::string gate;
  std::string projection;
  int64_t block = 0;
  kernels::Activation activation = kernels::Activation::gelu_tanh;
};

std::unique_ptr<Branch> make_branch(Builder& builder, const PerLayerGateSpec& spec);

}  // namespace upcast
