#include "kernels/cpu/cpu.h"
#include "kernels/cpu/work.h"

namespace upcast::kernels::cpu {

at::Tensor activation_forward(const at::Tensor& x, Activation function, bool gated, int64_t /*spare*/) {
  const int64_t width = x.size(1) / (gated ? 2 : 1);
  at::Tensor result = allocate({x.size(0), width}, x.options());
  const Rows in = rows_of(x);
  const Rows out = rows_of(result);
  for_each_token(x,
                 [&](int64_t t) { simd().activation_forward(function, gated, width, in.at(t), out.at(t)); });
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
    simd().activation_backward(function, gated, width, in.at(t), gradient.at(t), out.at(t));
  });
  return result;
}

}  // namespace upcast::kernels::cpu
