#include "src/pass/pass.h"

#include <ATen/ops/empty.h>

#include "kernels/random.h"

namespace upcast {

at::Tensor Pass::frozen(const at::Tensor& x, const kernels::Matrix& weight,
                        kernels::Direction direction) const {
  return kernels->frozen_product(*context, x, {&weight, 1}, direction, compute, {});
}

at::Tensor Pass::product(const at::Tensor& a, const at::Tensor& b) const {
  at::Tensor out = at::empty({a.size(0), b.size(1)}, a.options());
  kernels->dense_product(out, a, b, 1, /*accumulate=*/false);
  return out;
}

void Pass::add_product(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, float alpha) const {
  kernels->add_product(out, a, b, alpha);
}

at::Tensor Pass::dropout(const at::Tensor& x, uint64_t module_key, float probability) const {
  if (!dropout_key || probability == 0) return x;
  return kernels->dropout(x, rows.keys, kernels::random_bits(*dropout_key, module_key), probability);
}

at::Tensor Pass::widen(const kernels::Matrix& weight) const {
  const at::Tensor wide = at::empty({weight.rows, weight.cols}, weight.data.options().dtype(at::kFloat));
  kernels->widen(weight, wide);
  return weight.transposed ? wide.t() : wide;
}

}  // namespace upcast
