// Dropout, and the generator of kernels/random.h on tensors.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>

#include "kernels/reference/reference.h"

namespace upcast::kernels::reference {
namespace {

// LibTorch shifts signed integers only, so the copies of the sign bit are masked off.
at::Tensor shift_right(const at::Tensor& bits, int count) {
  return bits.bitwise_right_shift(count) & static_cast<int64_t>(~uint64_t{0} >> count);
}

}  // namespace

at::Tensor random_bits(const at::Tensor& keys, const at::Tensor& indices) {
  at::Tensor z = keys + (indices + 1) * static_cast<int64_t>(0x9E3779B97F4A7C15ULL);
  z = (z ^ shift_right(z, 30)) * static_cast<int64_t>(0xBF58476D1CE4E5B9ULL);
  z = (z ^ shift_right(z, 27)) * static_cast<int64_t>(0x94D049BB133111EBULL);
  return z ^ shift_right(z, 31);
}

at::Tensor random_unit(const at::Tensor& keys, const at::Tensor& indices) {
  return shift_right(random_bits(keys, indices), 40).to(at::kFloat) * 0x1p-24F;
}

at::Tensor dropout(const at::Tensor& x, const at::Tensor& token_keys, uint64_t key, float probability) {
  const at::Tensor keys =
      random_bits(at::full({1}, static_cast<int64_t>(key), token_keys.options()), token_keys);
  const at::Tensor units = random_unit(keys.unsqueeze(1), at::arange(x.size(1), token_keys.options()));
  return (x.to(at::kFloat) * (1 / (1 - probability)))
      .masked_fill_(units < probability, 0)
      .to(x.scalar_type());
}

}  // namespace upcast::kernels::reference
