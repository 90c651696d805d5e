// A short causal convolution over the tokens of each example: a depthwise Conv1d module.
#pragma once

#include "src/model/builder.h"

namespace upcast {

struct ConvolutionSpec {
  std::string module;
  int64_t taps = 0;
  bool bias = false;
};

// A call covers as many channels as `x` has, from `first` on. It records nothing.
class Convolution {
 public:
  Convolution(Builder& builder, const ConvolutionSpec& spec, int64_t channels);

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, int64_t first = 0) const;
  // Writes `dx`.
  void backward(const StagePass& pass, const at::Tensor& dx, const at::Tensor& x, const at::Tensor& dy,
                int64_t first = 0) const;

 private:
  kernels::Convolution operands(const StagePass& pass, int64_t first, int64_t channels) const;

  std::string module_;
  ModuleWeight weight_;  // [channels, 1, taps]
  ModuleWeight bias_;
};

}  // namespace upcast
