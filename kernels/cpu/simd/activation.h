// The feed-forward activation of one token.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

void activation_forward(Activation function, bool gated, int64_t width, const Rows x, const Rows out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    prefetch_below(x, i);
    prefetch_below(out, i);
    if (gated) prefetch_below(x, width + i);
    const Vector value = activate(function, load(x, i, width - i)).value;
    store(gated ? value * load(x, width + i, width - i) : value, out, i, width - i);
  }
}

void activation_backward(Activation function, bool gated, int64_t width, const Rows x, const Rows d_out,
                         const Rows d_x) {
  for (int64_t i = 0; i < width; i += kLanes) {
    prefetch_below(x, i);
    prefetch_below(d_out, i);
    prefetch_below(d_x, i);
    const Curve curve = activate(function, load(x, i, width - i));
    Vector gradient = load(d_out, i, width - i);
    if (gated) {
      prefetch_below(x, width + i);
      prefetch_below(d_x, width + i);
      store(gradient * curve.value, d_x, width + i, width - i);
      gradient = gradient * load(x, width + i, width - i);
    }
    store(gradient * curve.slope, d_x, i, width - i);
  }
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
