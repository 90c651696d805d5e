// The causal convolution of one token.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

void convolve(int64_t width, const Rows x, int64_t step, int64_t count, const float* taps, const float* bias,
              const Rows out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    Vector sum = bias ? load(bias + i, width - i) : zeros();
    for (int64_t tap = 0; tap < count; ++tap) {
      sum = hn::MulAdd(load(x, tap * step * x.stride + i, width - i), load(taps - tap * width + i, width - i),
                       sum);
    }
    store(sum, out, i, width - i);
  }
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
