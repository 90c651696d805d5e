// The feed-forward layer (MLP), gated or not.
#pragma once

#include "src/model/layers/branch.h"

namespace upcast {

struct FeedForwardSpec {
  std::vector<std::string> inputs;  // gate and up, or a single ungated one
  std::string output;
  int64_t width = 0;
  kernels::Activation activation = kernels::Activation::silu;
  bool bias = false;
};

std::unique_ptr<Branch> make_branch(Builder& builder, const FeedForwardSpec& spec);

}  // namespace upcast
