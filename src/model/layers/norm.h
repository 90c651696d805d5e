// RMSNorm or LayerNorm, with the residual addition before it.
#pragma once

#include "src/model/builder.h"

namespace upcast {

class Norm {
 public:
  Norm(Builder& builder, NormSpec spec, int64_t width);
  static std::optional<Norm> if_any(Builder& builder, const std::optional<NormSpec>& spec, int64_t width);

  // Normalises x + branch; `branch` may be undefined.
  kernels::NormResult forward(const StagePass& pass, const at::Tensor& x, const at::Tensor& branch,
                              kernels::RowFormat out) const;
  // The gradient of x + branch, with `d_sum` added if that is defined.
  kernels::NormGradient backward(const StagePass& pass, const at::Tensor& d_out, const at::Tensor& d_sum,
                                 kernels::RowFormat rounded = {}) const;
  // Per row. It keeps x + branch, whose values have `value_bytes` each: those of `x` if there is no branch,
  // and otherwise fp32's.
  Footprint footprint(int64_t value_bytes) const { return {.kept = value_bytes * width_ + 2 * kFloatBytes}; }

  kernels::NormWeights weights(const StagePass& pass) const;
  int64_t width() const { return width_; }
  bool trains(const StagePass& pass) const { return pass.trained(gain_) != nullptr; }

 private:
  NormSpec spec_;
  int64_t width_;
  ModuleWeight gain_;
  ModuleWeight bias_;
};

}  // namespace upcast
