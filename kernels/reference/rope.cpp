#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include "kernels/reference/reference.h"

namespace upcast::kernels::reference {
namespace {

// A `sign` of -1 rotates the other way, which is the transpose that backward needs.
at::Tensor rotate(const at::Tensor& x, const Rotation& rotation, float sign) {
  const int64_t pairs = rotation.cos.size(1);
  const at::Tensor cos = rotation.cos.unsqueeze(1);
  const at::Tensor sin = rotation.sin.unsqueeze(1) * sign;
  const at::Tensor low = x.narrow(2, 0, pairs);
  const at::Tensor high = x.narrow(2, pairs, pairs);
  return at::cat({low * cos - high * sin, high * cos + low * sin, x.slice(2, 2 * pairs)}, 2);
}

}  // namespace

at::Tensor gain_in_fp32(const Rotation& rotation) {
  if (!rotation.gain.defined()) return {};
  return in_fp32({.gain = rotation.gain, .gain_offset = rotation.gain_offset}, rotation.gain).gain;
}

void rope_forward(const at::Tensor& out, const at::Tensor& x, const Rotation& rotation) {
  at::Tensor values = x.to(at::kFloat);
  if (rotation.gain.defined()) values = values * inverse_rms(values, rotation.eps) * gain_in_fp32(rotation);
  out.copy_(rotate(values, rotation, 1));
}

void rope_backward(const at::Tensor& gradient, const at::Tensor& x, const Rotation& rotation) {
  at::Tensor result = rotate(gradient.to(at::kFloat), rotation, -1);
  if (rotation.gain.defined()) {
    const at::Tensor values = x.to(at::kFloat);
    const at::Tensor inverse = inverse_rms(values, rotation.eps);
    result = rms_backward(result * gain_in_fp32(rotation), values * inverse, inverse);
  }
  gradient.copy_(result);
}

}  // namespace upcast::kernels::reference
