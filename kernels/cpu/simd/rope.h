// RoPE on one token's heads.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

void rotate(const Rows x, const Rows out, int64_t heads, int64_t width, const float* cos, const float* sin,
            int64_t pairs, float sign) {
  for (int64_t head = 0; head < heads; ++head) {
    const Rows from = x.at(head);
    const Rows to = out.at(head);
    for (int64_t i = 0; i < pairs; i += kLanes) {
      const int64_t left = pairs - i;
      const Vector c = load(cos + i, left);
      const Vector s = load(sin + i, left) * splat(sign);
      const Vector low = load(from, i, left);
      const Vector high = load(from, pairs + i, left);
      store(hn::NegMulAdd(high, s, low * c), to, i, left);
      store(hn::MulAdd(low, s, high * c), to, pairs + i, left);
    }
    if (from.data == to.data) continue;
    for (int64_t i = 2 * pairs; i < width; i += kLanes) store(load(from, i, width - i), to, i, width - i);
  }
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
