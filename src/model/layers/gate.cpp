#include "src/model/layers/gate.h"

#include <ATen/TensorOperators.h>

#include "kernels/spare.h"

namespace upcast {

at::Tensor apply_gate(const StagePass& pass, const kernels::Gated& inputs, kernels::Activation function,
                      int64_t spare) {
  const at::Tensor& x = inputs.x;
  at::Tensor out = kernels::empty_rows(x.size(0), x.size(1) * x.size(2), spare, x.options());
  pass.kernels->gate_forward(out.view(x.sizes()), inputs, function);
  return out;
}

Gain Gain::of_norm(Builder& builder, const std::string& module, int64_t width) {
  return {module, builder.weight(module, {.name = module + ".weight", .shape = {width}}, /*decays=*/false)};
}

at::Tensor Gain::forward(const StagePass& pass, const at::Tensor& x, int64_t spare) const {
  pass.probe_weight(name_, weight_);
  at::Tensor gains = pass.vector(weight_);
  if (scale_ != 1) gains = gains.to(at::kFloat) * scale_;
  return apply_gate(pass, gated_rows(gains.to(x.scalar_type()).expand_as(x), x),
                    kernels::Activation::identity, spare);
}

at::Tensor Gain::backward(const StagePass& pass, const at::Tensor& x, const at::Tensor& dy) const {
  if (const Parameter* gains = pass.trained(weight_))
    gains->gradient.add_((x.to(at::kFloat) * dy).sum(0), scale_);
  return forward(pass.untaped(), dy);
}

}  // namespace upcast
