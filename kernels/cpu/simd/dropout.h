// Dropout of one token.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

void dropout(const Rows x, const Rows out, int64_t width, uint64_t key, float probability) {
  const Vector factor = splat(1 / (1 - probability));
  float units[kUnitBatch];
  for (int64_t first = 0; first < width; first += kUnitBatch) {
    const int64_t end = std::min(width, first + kUnitBatch);
    draw_units(key, first, end - first, units);
    for (int64_t i = first; i < end; i += kLanes) {
      const auto dropped = load(units + (i - first)) < splat(probability);
      store(hn::IfThenZeroElse(dropped, load(x, i, end - i) * factor), out, i, end - i);
    }
  }
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
