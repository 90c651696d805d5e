#include "kernels/cpu/cpu.h"
#include "kernels/cpu/work.h"

namespace upcast::kernels::cpu {

at::Tensor softmax_chunk(const at::Tensor& logits, const at::Tensor& targets, float softcap) {
  at::Tensor result = allocate({logits.size(0), 3}, at::kFloat);
  const int64_t width = logits.size(1);
  const Rows rows = rows_of(logits);
  const auto target = targets.accessor<int64_t, 1>();
  float* const stats = floats_of(result);
  for_each_token(logits,
                 [&](int64_t t) { simd().softmax(rows.at(t), width, target[t], softcap, stats + 3 * t); });
  return result;
}

}  // namespace upcast::kernels::cpu
