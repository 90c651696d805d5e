// The feed-forward layer (MLP), gated or not.
#pragma once

#include "src/model/layers/frame.h"

namespace upcast {

struct FeedForwardSpec {
  std::vector<std::string> inputs;  // gate and up, or a single ungated one
  std::string output;
  int64_t width = 0;
  kernels::Activation activation = kernels::Activation::silu;
  bool bias = false;
  bool fused_gate = false;  // the single input yields gate and up
  FrameSpec frame;
};

std::unique_ptr<Branch> make_branch(Builder& builder, const FeedForwardSpec& spec);

}  // namespace upcast
