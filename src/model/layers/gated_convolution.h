// LFM2's token mixer: in_proj gives B, C and x, and the result is out_proj(C * convolution(B * x)).
#pragma once

#include "src/model/layers/branch.h"

namespace upcast {

struct GatedConvolutionSpec {
  std::string module;  // holds in_proj, conv and out_proj
  int64_t taps = 0;
  bool bias = false;  // in all three
};

std::unique_ptr<Branch> make_branch(Builder& builder, const GatedConvolutionSpec& spec);

}  // namespace upcast
