// Products by element: f(gate) * x, and a vector of gains.
#pragma once

#include "src/model/builder.h"

namespace upcast {

// Rows as the gate kernels take them: one head each.
inline kernels::Gated gated_rows(const at::Tensor& gate, const at::Tensor& x) {
  return {gate.unsqueeze(1), x.unsqueeze(1)};
}

// f(gate) * x in new rows, [tokens, heads * width], each followed by `spare` columns.
at::Tensor apply_gate(const StagePass& pass, const kernels::Gated& inputs, kernels::Activation function,
                      int64_t spare = 0);

// Multiplies rows by a weight: the gain of a norm whose normalising is done elsewhere.
class Gain {
 public:
  Gain(std::string name, ModuleWeight weight, float scale = 1)
      : name_(std::move(name)), weight_(std::move(weight)), scale_(scale) {}
  // The `weight` of a norm module.
  static Gain of_norm(Builder& builder, const std::string& module, int64_t width);

  at::Tensor forward(const StagePass& pass, const at::Tensor& x, int64_t spare = 0) const;
  // `x` may be left undefined unless trains().
  at::Tensor backward(const StagePass& pass, const at::Tensor& x, const at::Tensor& dy) const;
  bool trains(const StagePass& pass) const { return pass.trained(weight_) != nullptr; }

 private:
  std::string name_;
  ModuleWeight weight_;
  float scale_;
};

}  // namespace upcast
