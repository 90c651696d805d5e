#include <ATen/TensorOperators.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>

#include "kernels/codebooks.h"
#include "kernels/reference/reference.h"

namespace upcast::kernels::reference {
namespace {

at::Tensor load(const Moment& moment, bool is_signed) {
  if (!moment.scales.defined()) return moment.data;
  const at::Tensor blocks = look_up(dynamic_codebook(is_signed), moment.data).view({-1, kMomentBlock});
  return (blocks * moment.scales.unsqueeze(1)).flatten();
}

void store(const Moment& moment, const at::Tensor& values, bool is_signed) {
  if (!moment.scales.defined()) {
    moment.data.copy_(values);
    return;
  }
  const at::Tensor blocks = values.view({-1, kMomentBlock});
  const at::Tensor absmax = blocks.abs().amax(1, true);
  const at::Tensor codes = codebook_on(dynamic_codebook(is_signed), values.device());
  const at::Tensor midpoints = (codes.slice(0, 0, -1) + codes.slice(0, 1)) * 0.5;
  moment.data.copy_(at::bucketize(blocks / absmax.where(absmax > 0, 1), midpoints).flatten());
  moment.scales.copy_(absmax.flatten());
}

}  // namespace

at::Tensor sum_of_squares(const at::Tensor& values) {
  // A fixed reduction order. LibTorch splits a long sum between threads, but never one of kRow values.
  constexpr int64_t kRow = 2048;
  constexpr int64_t kPiece = kRow * kRow;
  at::Tensor total = at::zeros({1}, values.options().dtype(at::kDouble));
  for (int64_t first = 0; first < values.numel(); first += kPiece) {
    const at::Tensor squares = values.slice(0, first, first + kPiece).to(at::kDouble).square();
    const int64_t padding = (kRow - squares.numel() % kRow) % kRow;
    total.add_(at::constant_pad_nd(squares, {0, padding}).view({-1, kRow}).sum(1).sum());
  }
  return total;
}

// Avoids LibTorch's fused operators (addcmul, lerp), which round differently in their vectorised loop and in
// its scalar tail. An element's bits would then depend on its position.
void adamw(const at::Tensor& values, const at::Tensor& gradients, const Moment& first, const Moment& second,
           const AdamStep& step) {
  if (values.numel() == 0) return;
  const AdamCoefficients c = adam_coefficients(step);
  const at::Tensor g = gradients * c.gradient_factor;
  at::Tensor m = load(first, true);
  m = m + (g - m) * c.first_rate;
  const at::Tensor v = load(second, false) * c.beta2 + g * g * c.second_rate;
  values.mul_(c.decay).sub_(m / (v.sqrt() * c.second_correction + c.eps) * c.step_size);
  store(first, m, true);
  store(second, v, false);
}

}  // namespace upcast::kernels::reference
