// A mixture of experts: a router chooses a few for each token, and tokens are grouped by expert.
#pragma once

#include "src/model/layers/branch.h"

namespace upcast {

// Its names, like those of ExpertsSpec, are relative to the layer's module.
struct RouterSpec {
  std::string module = "gate";
  int64_t chosen = 0;       // experts per token
  bool sigmoid = false;     // how logits become scores; otherwise a softmax
  bool renormalise = true;  // whether a token's chosen scores are scaled to a sum of 1
  std::string choice_bias;  // a stored vector that is added to the scores for choosing alone. Empty: none
};

struct ExpertsSpec {
  std::string module;       // in transformers' memory, such as model.layers.0.mlp; adapters use this name
  std::string file_module;  // in files that give the layer another name
  int64_t count = 0;
  int64_t width = 0;
  kernels::Activation activation = kernels::Activation::silu;
  RouterSpec router;

  // In memory all the experts are experts.gate_up_proj and experts.down_proj, each [count, out, in]. Files
  // may instead have three modules for each expert.
  std::string file_gate = "gate_proj";
  std::string file_up = "up_proj";
  std::string file_down = "down_proj";

  // What the files call a tensor of this layer, such as "gate.weight".
  std::string in_files(const BaseSource& source, const std::string& name) const {
    const std::string in_memory = module + "." + name;
    return source.contains(in_memory) ? in_memory : file_module + "." + name;
  }
};

std::unique_ptr<Branch> make_branch(Builder& builder, const ExpertsSpec& spec);

}  // namespace upcast
