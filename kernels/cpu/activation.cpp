#include "kernels/cpu/cpu.h"
#include "kernels/cpu/work.h"

namespace upcast::kernels::cpu {
namespace {

// Of a tensor [tokens, heads, width].
struct HeadsOf {
  explicit HeadsOf(const at::Tensor& tensor) : tokens(rows_of(tensor)), stride(tensor.stride(1)) {}
  Rows at(int64_t token, int64_t head) const { return tokens.at(token, head * stride); }

  Rows tokens;
  int64_t stride;
};

}  // namespace

at::Tensor activation_forward(const at::Tensor& x, Activation function, bool gated, int64_t /*spare*/) {
  const int64_t width = x.size(1) / (gated ? 2 : 1);
  at::Tensor result = allocate({x.size(0), width}, x.options());
  const Rows in = rows_of(x);
  const Rows out = rows_of(result);
  for_each_token(x, [&](int64_t t) {
    if (function == Activation::clamped_swiglu) return simd().clamped_swiglu(width, in.at(t), {}, out.at(t));
    simd().gate_forward(function, width, in.at(t), gated ? in.at(t, width) : Rows(), out.at(t));
  });
  return result;
}

at::Tensor activation_backward(const at::Tensor& d_out, const at::Tensor& x, Activation function, bool gated,
                               int64_t /*spare*/) {
  at::Tensor result = allocate(x.sizes(), x.options());
  const int64_t width = d_out.size(1);
  const Rows in = rows_of(x);
  const Rows gradient = rows_of(d_out);
  const Rows out = rows_of(result);
  for_each_token(x, [&](int64_t t) {
    if (function == Activation::clamped_swiglu)
      return simd().clamped_swiglu(width, in.at(t), gradient.at(t), out.at(t));
    simd().gate_backward(function, width, in.at(t), gated ? in.at(t, width) : Rows(), gradient.at(t),
                         out.at(t), out.at(t, width));
  });
  return result;
}

void gate_forward(const at::Tensor& out, const Gated& inputs, Activation function) {
  const HeadsOf gate(inputs.gate);
  const HeadsOf x(inputs.x);
  const HeadsOf to(out);
  for_each_token(out, [&, heads = out.size(1), width = out.size(2)](int64_t t) {
    for (int64_t h = 0; h < heads; ++h)
      simd().gate_forward(function, width, gate.at(t, h), x.at(t, h), to.at(t, h));
  });
}

void gate_backward(const Gated& gradients, const at::Tensor& d_out, const Gated& inputs,
                   Activation function) {
  const HeadsOf gate(inputs.gate);
  const HeadsOf x(inputs.x);
  const HeadsOf from(d_out);
  const HeadsOf d_gate(gradients.gate);
  const HeadsOf d_x(gradients.x);
  for_each_token(d_out, [&, heads = d_out.size(1), width = d_out.size(2)](int64_t t) {
    for (int64_t h = 0; h < heads; ++h) {
      simd().gate_backward(function, width, gate.at(t, h), x.at(t, h), from.at(t, h), d_gate.at(t, h),
                           d_x.at(t, h));
    }
  });
}

}  // namespace upcast::kernels::cpu
