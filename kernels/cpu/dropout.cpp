#include "kernels/cpu/cpu.h"
#include "kernels/cpu/work.h"
#include "kernels/random.h"

namespace upcast::kernels::cpu {

at::Tensor dropout(const at::Tensor& x, const at::Tensor& token_keys, uint64_t key, float probability) {
  at::Tensor result = allocate(x.sizes(), x.options());
  const int64_t width = x.size(1);
  const Rows in = rows_of(x);
  const Rows out = rows_of(result);
  const auto keys = token_keys.accessor<int64_t, 1>();
  for_each_token(x, [&](int64_t t) {
    simd().dropout(in.at(t), out.at(t), width, random_bits(key, keys[t]), probability);
  });
  return result;
}

}  // namespace upcast::kernels::cpu
