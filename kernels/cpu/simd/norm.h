// RMSNorm and LayerNorm of one token.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

void norm_forward(const NormRow norm, Rows x, const Rows branch, const Rows sum, const Rows out,
                  float* stats) {
  const int64_t width = norm.width;
  Vector values = zeros();
  Vector squares = zeros();
  for (int64_t i = 0; i < width; i += kLanes) {
    Vector v = load(x, i, width - i);
    if (branch.data) {
      v = v + load(branch, i, width - i);
      store(v, sum, i, width - i);
    }
    values = values + v;
    squares = hn::MulAdd(v, v, squares);
  }
  if (branch.data) x = sum;
  stats[0] = norm.centered ? total(values) / static_cast<float>(width) : 0;
  const Vector mean = splat(stats[0]);
  if (norm.centered) {
    squares = zeros();
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vector v = first_lanes(load(x, i, width - i) - mean, width - i, zeros());
      squares = hn::MulAdd(v, v, squares);
    }
  }
  stats[1] = 1 / std::sqrt(total(squares) / static_cast<float>(width) + norm.eps);
  if (!out.data) return;
  const Vector inverse = splat(stats[1]);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vector bias = norm.bias ? load(norm.bias + i, width - i) : zeros();
    const Vector normed = (load(x, i, width - i) - mean) * inverse;
    store(hn::MulAdd(normed, load(norm.gain + i, width - i), bias), out, i, width - i);
  }
}

void norm_backward(const NormRow norm, const Rows d_out, const Rows d_sum, const Rows sum, const float* stats,
                   const Rows d_x) {
  const int64_t width = norm.width;
  const Vector mean = splat(stats[0]);
  const Vector inverse = splat(stats[1]);
  Vector plain = zeros();
  Vector weighted = zeros();
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vector d_normed = load(d_out, i, width - i) * load(norm.gain + i, width - i);
    plain = plain + d_normed;
    weighted = hn::MulAdd(d_normed, (load(sum, i, width - i) - mean) * inverse, weighted);
  }
  const Vector shift = splat(norm.centered ? total(plain) / static_cast<float>(width) : 0);
  const Vector along = splat(total(weighted) / static_cast<float>(width));
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vector d_normed = load(d_out, i, width - i) * load(norm.gain + i, width - i);
    const Vector across = hn::NegMulAdd((load(sum, i, width - i) - mean) * inverse, along, d_normed - shift);
    store(hn::MulAdd(across, inverse, d_sum.data ? load(d_sum, i, width - i) : zeros()), d_x, i, width - i);
  }
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
