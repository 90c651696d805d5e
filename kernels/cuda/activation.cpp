#include "kernels/cuda/activation_args.h"
#include "kernels/cuda/operations.h"
#include "kernels/spare.h"

namespace upcast::kernels::cuda {
namespace {

HeadsOf heads_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {activation_rows(tensor.select(1, 0)), tensor.stride(1)};
}

void gate(const Gated& outputs, const at::Tensor& d_out, const Gated& inputs, Activation function) {
  launch(GateArgs{.gate = heads_of(inputs.gate),
                  .x = heads_of(inputs.x),
                  .d_out = heads_of(d_out),
                  .out = heads_of(outputs.gate),
                  .d_x = heads_of(outputs.x),
                  .tokens = inputs.gate.size(0),
                  .heads = inputs.gate.size(1),
                  .width = inputs.gate.size(2),
                  .function = function});
}

// The backward pass if `d_out` is defined.
at::Tensor activation(const at::Tensor& d_out, const at::Tensor& x, Activation function, bool gated,
                      int64_t spare) {
  const int64_t width = gated ? x.size(1) / 2 : x.size(1);
  at::Tensor out = empty_rows(x.size(0), d_out.defined() ? x.size(1) : width, spare, x.options());
  if (function == Activation::clamped_swiglu) {
    launch(ClampedSwigluArgs{.x = activation_rows(x),
                             .d_out = activation_rows(d_out),
                             .out = activation_rows(out),
                             .tokens = x.size(0),
                             .width = width});
    return out;
  }
  const auto halves = [&](const at::Tensor& rows) {
    const at::Tensor one_head = rows.unsqueeze(1);
    return Gated{one_head.slice(2, 0, width), rows.size(1) > width ? one_head.slice(2, width) : at::Tensor()};
  };
  gate(halves(out), d_out.defined() ? d_out.unsqueeze(1) : d_out, halves(x), function);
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

void gate_forward(const at::Tensor& out, const Gated& inputs, Activation function) {
  gate({out}, {}, inputs, function);
}

void gate_backward(const Gated& gradients, const at::Tensor& d_out, const Gated& inputs,
                   Activation function) {
  gate(gradients, d_out, inputs, function);
}

}  // namespace upcast::kernels::cuda
