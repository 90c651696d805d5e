#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>

#include "kernels/reference/reference.h"

namespace upcast::kernels::reference {
namespace {

const char* gelu_form(Activation function) {
  return function == Activation::gelu_tanh ? "tanh" : "none";
}

at::Tensor activate(const at::Tensor& x, Activation function) {
  if (function == Activation::silu) return at::silu(x);
  if (function == Activation::relu) return x.relu();
  return at::gelu(x, gelu_form(function));
}

at::Tensor times_slope(const at::Tensor& gradient, const at::Tensor& x, Activation function) {
  if (function == Activation::silu) return at::silu_backward(gradient, x);
  if (function == Activation::relu) return at::threshold_backward(gradient, x, 0);
  return at::gelu_backward(gradient, x, gelu_form(function));
}

}  // namespace

at::Tensor activation_forward(const at::Tensor& x, Activation function, bool gated, int64_t /*spare*/) {
  const at::Tensor values = x.to(at::kFloat);
  if (!gated) return activate(values, function).to(x.scalar_type());
  const std::vector<at::Tensor> halves = values.chunk(2, 1);
  return (activate(halves[0], function) * halves[1]).to(x.scalar_type());
}

at::Tensor activation_backward(const at::Tensor& d_out, const at::Tensor& x, Activation function, bool gated,
                               int64_t /*spare*/) {
  const at::Tensor gradient = d_out.to(at::kFloat);
  const at::Tensor values = x.to(at::kFloat);
  if (!gated) return times_slope(gradient, values, function).to(x.scalar_type());
  const std::vector<at::Tensor> halves = values.chunk(2, 1);
  const at::Tensor d_gate = times_slope(gradient * halves[1], halves[0], function);
  return at::cat({d_gate, gradient * activate(halves[0], function)}, 1).to(x.scalar_type());
}

}  // namespace upcast::kernels::reference
