// A mixture of experts: a router chooses a few for each token, and tokens are grouped by expert.
#pragma once

#include "src/model/layers/branch.h"

namespace upcast {

// Its names, like those of ExpertsSpec, are relative to the layer's module, and an empty one means none.
struct RouterSpec {
  std::string module = "gate";
  int64_t chosen = 0;       // experts per token
  bool sigmoid = false;     // how logits become scores; otherwise a softmax
  bool renormalise = true;  // whether a token's chosen scores are scaled to a sum of 1
  std::string choice_bias;  // a stored vector that is added to the scores for choosing alone
  // As in kernels::RoutingSpec.
  int64_t groups = 1;
  int64_t kept_groups = 1;
  float scale = 1;
  std::string expert_scales;

  bool bias = false;
  bool is_linear = false;  // a torch.nn.Linear, which `all-linear` selects
  std::string input_gain;  // a vector that multiplies the input, as 1 / sqrt(hidden) then does too
};

struct ExpertsSpec {
  std::string module;       // in transformers' memory, such as model.layers.0.mlp; adapters use this name
  std::string file_module;  // in files that give the layer another name
  int64_t count = 0;
  int64_t width = 0;
  kernels::Activation activation = kernels::Activation::silu;
  RouterSpec router;

  // In memory all the experts are experts.gate_up_proj, or experts.up_proj if they have no gate, and
  // experts.down_proj. Each is [count, out, in].
  bool gated = true;
  bool transposed = false;  // [count, in, out] instead, in memory and in every file
  bool bias = false;        // each has a [count, out] beside it, with _bias after its name
  // Files may instead have these modules for each expert.
  std::string file_gate = "gate_proj";
  std::string file_up = "up_proj";
  std::string file_down = "down_proj";

  // Around the experts, and not around the router.
  std::string input_gain;  // as in FrameSpec
  std::optional<NormSpec> output_norm;
  int64_t latent = 0;  // the width that fc1_latent_proj narrows to, and fc2_latent_proj widens from. 0: none
  bool latent_bias = false;

  // What the files call a tensor of this layer, such as "gate.weight".
  std::string in_files(const BaseSource& source, const std::string& name) const {
    const std::string in_memory = module + "." + name;
    return source.contains(in_memory) ? in_memory : file_module + "." + name;
  }
};

std::unique_ptr<Branch> make_branch(Builder& builder, const ExpertsSpec& spec);

}  // namespace upcast
