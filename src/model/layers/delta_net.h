// Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5. Queries, keys and values pass a short
// convolution, and then the gated delta rule (kernels/recurrence.h). Each head of the result is normalised,
// and gated by z.
#pragma once

#include "src/model/layers/branch.h"

namespace upcast {

struct DeltaNetSpec {
  std::string module;
  int64_t key_heads = 0;
  int64_t heads = 0;  // of values
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t taps = 0;
  kernels::Activation activation = kernels::Activation::silu;  // after the convolution
  float eps = 0;
  // The input modules are in_proj_qkvz and in_proj_ba, whose outputs are grouped by key head. Otherwise they
  // are in_proj_qkv, in_proj_z, in_proj_b and in_proj_a.
  bool grouped_inputs = false;
};

std::unique_ptr<Branch> make_branch(Builder& builder, const DeltaNetSpec& spec);

}  // namespace upcast
