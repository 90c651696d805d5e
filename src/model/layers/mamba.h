// Mamba-2's mixer. in_proj gives z, x, B, C and each head's step. x, B and C pass a short convolution, and
// then the recurrence of kernels/recurrence.h, as its values, keys and queries. D times x is added, and the
// sum is gated by z and then normalised in groups.
#pragma once

#include "src/model/layers/branch.h"
#include "src/model/layers/decay.h"

namespace upcast {

struct MambaSpec {
  std::string module;
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t groups = 0;  // of heads that share B and C, and that are normalised together
  int64_t state_dim = 0;
  int64_t taps = 0;
  kernels::Activation activation = kernels::Activation::silu;  // after the convolution
  bool bias = false;                                           // of in_proj and out_proj
  bool convolution_bias = false;
  float eps = 0;
  StepLimits step_limits;
};

std::unique_ptr<Branch> make_branch(Builder& builder, const MambaSpec& spec);

}  // namespace upcast
