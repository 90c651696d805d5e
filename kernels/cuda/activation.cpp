#include "kernels/cuda/activation_args.h"
#include "kernels/cuda/operations.h"
#include "kernels/spare.h"

namespace upcast::kernels::cuda {
namespace {

Function function_of(Activation function) {
  if (function == Activation::silu) return Function::silu;
  if (function == Activation::gelu) return Function::gelu;
  return function == Activation::gelu_tanh ? Function::gelu_tanh : Function::relu;
}

// The backward pass if `d_out` is defined.
at::Tensor activation(const at::Tensor& d_out, const at::Tensor& x, Activation function, bool gated,
                      int64_t spare) {
  const int64_t width = gated ? x.size(1) / 2 : x.size(1);
  at::Tensor out = empty_rows(x.size(0), d_out.defined() ? x.size(1) : width, spare, x.options());
  launch(ActivationArgs{.x = activations(x),
                        .d_out = activation_rows(d_out),
                        .out = activation_rows(out),
                        .tokens = x.size(0),
                        .width = width,
                        .function = function_of(function),
                        .gated = gated});
  return out;
}

}  // namespace

at::Tensor activation_forward(const at::Tensor& x, Activation function, bool gated, int64_t spare) {
  return activation({}, x, function, gated, spare);
}

at::Tensor activation_backward(const at::Tensor& d_out, const at::Tensor& x, Activation function, bool gated,
                               int64_t spare) {
  return activation(d_out, x, function, gated, spare);
}

}  // namespace upcast::kernels::cuda
