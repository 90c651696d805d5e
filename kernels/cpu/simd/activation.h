// The feed-forward activation of one token, and the gate of one head.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

// The two factors of Activation::clamped_swiglu. The comparisons let a NaN through.
HWY_INLINE Curve clamped_gate(Vector x) {
  const auto beyond = x > splat(kSwigluLimit);
  const Curve silu =
      activate(Activation::silu, hn::IfThenElse(beyond, splat(kSwigluLimit), x) * splat(kSwigluSlope));
  return {silu.value * splat(1 / kSwigluSlope), hn::IfThenZeroElse(beyond, silu.slope)};
}

HWY_INLINE Curve clamped_up(Vector x) {
  const auto beyond = hn::Abs(x) > splat(kSwigluLimit);
  return {hn::IfThenElse(beyond, hn::CopySign(splat(kSwigluLimit), x), x) + splat(1),
          hn::IfThenZeroElse(beyond, splat(1))};
}

// The backward pass if `d_out` is there.
void clamped_swiglu(int64_t width, const Rows x, const Rows d_out, const Rows out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = 2 * (width - i);
    const Vector first = load(x, 2 * i, left);
    const Vector second = left > kLanes ? load(x, 2 * i + kLanes, left - kLanes) : zeros();
    const Curve gate = clamped_gate(hn::ConcatEven(kF32, second, first));
    const Curve up = clamped_up(hn::ConcatOdd(kF32, second, first));
    if (!d_out.data) {
      store(gate.value * up.value, out, i, width - i);
      continue;
    }
    const Vector gradient = load(d_out, i, width - i);
    float pairs[2 * kLanes];
    hn::StoreInterleaved2(gradient * up.value * gate.slope, gradient * gate.value * up.slope, kF32, pairs);
    store(load(pairs), out, 2 * i, left);
    if (left > kLanes) store(load(pairs + kLanes), out, 2 * i + kLanes, left - kLanes);
  }
}

// Without `x`, the gate's value alone.
void gate_forward(Activation function, int64_t width, const Rows gate, const Rows x, const Rows out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    prefetch_below(gate, i);
    prefetch_below(out, i);
    if (x.data) prefetch_below(x, i);
    const Vector value = activate(function, load(gate, i, width - i)).value;
    store(x.data ? value * load(x, i, width - i) : value, out, i, width - i);
  }
}

void gate_backward(Activation function, int64_t width, const Rows gate, const Rows x, const Rows d_out,
                   const Rows d_gate, const Rows d_x) {
  for (int64_t i = 0; i < width; i += kLanes) {
    prefetch_below(gate, i);
    prefetch_below(d_out, i);
    prefetch_below(d_gate, i);
    const Curve curve = activate(function, load(gate, i, width - i));
    Vector gradient = load(d_out, i, width - i);
    if (x.data) {
      prefetch_below(x, i);
      prefetch_below(d_x, i);
      store(gradient * curve.value, d_x, i, width - i);
      gradient = gradient * load(x, i, width - i);
    }
    store(gradient * curve.slope, d_gate, i, width - i);
  }
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
