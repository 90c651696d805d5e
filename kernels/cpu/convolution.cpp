#include "kernels/cpu/cpu.h"
#include "kernels/cpu/work.h"

namespace upcast::kernels::cpu {

void convolve(const at::Tensor& out, const at::Tensor& x, const Convolution& convolution,
              Direction direction) {
  const bool forward = direction == Direction::forward;
  const int64_t tokens = x.size(0);
  const int64_t width = x.size(1);
  const int64_t taps = convolution.taps.size(0);
  const float* const last_tap = floats_of(convolution.taps) + (taps - 1) * width;
  const float* const bias = forward ? floats_of(convolution.bias) : nullptr;
  const auto* const positions = convolution.positions.const_data_ptr<int64_t>();
  const Rows from = rows_of(x);
  const Rows to = rows_of(out);
  for_each_token(x, [&](int64_t t) {
    int64_t count = 1;
    while (count < taps && (forward ? positions[t] >= count : t + count < tokens && positions[t + count] > 0))
      ++count;
    simd().convolve(width, from.at(t), forward ? -1 : 1, count, last_tap, bias, to.at(t));
  });
}

}  // namespace upcast::kernels::cpu
