#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/threshold_backward.h>

#include "kernels/reference/reference.h"

namespace upcast::kernels::reference {
namespace {

const char* gelu_form(Activation function) {
  return function == Activation::gelu_tanh ? "tanh" : "none";
}

at::Tensor activate(const at::Tensor& x, Activation function) {
  switch (function) {
    case Activation::silu:
      return at::silu(x);
    case Activation::relu:
      return x.relu();
    case Activation::relu_squared:
      return x.relu().square();
    case Activation::sigmoid:
      return x.sigmoid();
    case Activation::identity:
      return x.clone();
    case Activation::clamped_swiglu:
      return at::silu(x.clamp_max(kSwigluLimit) * kSwigluSlope) / kSwigluSlope;
    default:
      return at::gelu(x, gelu_form(function));
  }
}

at::Tensor times_slope(const at::Tensor& gradient, const at::Tensor& x, Activation function) {
  switch (function) {
    case Activation::silu:
      return at::silu_backward(gradient, x);
    case Activation::relu:
      return at::threshold_backward(gradient, x, 0);
    case Activation::relu_squared:
      return gradient * x.relu() * 2;
    case Activation::sigmoid:
      return at::sigmoid_backward(gradient, x.sigmoid());
    case Activation::identity:
      return gradient.clone();
    case Activation::clamped_swiglu:
      return at::silu_backward(gradient, x * kSwigluSlope).masked_fill_(x > kSwigluLimit, 0);
    default:
      return at::gelu_backward(gradient, x, gelu_form(function));
  }
}

// In fp32, with the clamp and the offset of clamped_swiglu's second factor applied.
Gated factors_of(const at::Tensor& x, Activation function) {
  const at::Tensor values = x.to(at::kFloat);
  if (function == Activation::clamped_swiglu) {
    return {values.slice(1, 0, {}, 2), values.slice(1, 1, {}, 2).clamp(-kSwigluLimit, kSwigluLimit) + 1};
  }
  return {values.slice(1, 0, x.size(1) / 2), values.slice(1, x.size(1) / 2)};
}

// In fp32.
Gated gradients_of(const at::Tensor& d_out, const Gated& inputs, Activation function) {
  const at::Tensor gradient = d_out.to(at::kFloat);
  const at::Tensor gate = inputs.gate.to(at::kFloat);
  return {times_slope(gradient * inputs.x, gate, function), gradient * activate(gate, function)};
}

}  // namespace

at::Tensor activation_forward(const at::Tensor& x, Activation function, bool gated, int64_t /*spare*/) {
  if (!gated) return activate(x.to(at::kFloat), function).to(x.scalar_type());
  const Gated factors = factors_of(x, function);
  return (activate(factors.gate, function) * factors.x).to(x.scalar_type()).contiguous();
}

at::Tensor activation_backward(const at::Tensor& d_out, const at::Tensor& x, Activation function, bool gated,
                               int64_t /*spare*/) {
  if (!gated) return times_slope(d_out.to(at::kFloat), x.to(at::kFloat), function).to(x.scalar_type());
  const auto [d_gate, d_up] = gradients_of(d_out, factors_of(x, function), function);
  if (function != Activation::clamped_swiglu) return at::cat({d_gate, d_up}, 1).to(x.scalar_type());
  d_up.masked_fill_(x.slice(1, 1, {}, 2).abs() > kSwigluLimit, 0);
  return at::stack({d_gate, d_up}, 2).flatten(1).to(x.scalar_type());
}

void gate_forward(const at::Tensor& out, const Gated& inputs, Activation function) {
  out.copy_(activate(inputs.gate.to(at::kFloat), function) * inputs.x);
}

void gate_backward(const Gated& gradients, const at::Tensor& d_out, const Gated& inputs,
                   Activation function) {
  const Gated found = gradients_of(d_out, inputs, function);
  gradients.gate.copy_(found.gate);
  gradients.x.copy_(found.x);
}

}  // namespace upcast::kernels::reference
