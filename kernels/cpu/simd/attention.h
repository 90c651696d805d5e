// Attention's online softmax and its backward, between the GEMMs.

namespace upcast::kernels::cpu::HWY_NAMESPACE {

void dot_lanes(const float* a, const float* b, int64_t depth, int64_t count, bool pairs, float* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Vector sum = zeros();
    for (int64_t row = 0; row < depth; ++row) {
      const Vector x = load(a + row * kPanelCols + i);
      const Vector y = load(b + row * kPanelCols + i);
      sum = pairs ? multiply_add<kHasPairs>(x, y, sum) : multiply_add<false>(x, y, sum);
    }
    store(sum, out + i);
  }
}

// Soft-caps, biases and masks the scores of `key` for the vector of queries from `query`. The slope is
// the soft-cap's derivative.
HWY_INLINE Curve finish_scores(const ScoreBlock& block, int64_t key, int64_t query) {
  Curve score{load(block.scores + key * kPanelCols + query), splat(1)};
  if (block.softcap > 0) {
    const Vector t = tanh(score.value * splat(1 / block.softcap));
    score = {t * splat(block.softcap), hn::NegMulAdd(t, t, splat(1))};
  }
  if (block.bias) score.value = score.value + load(block.bias + query - key);
  const int64_t nearest = block.distance + query - key;
  if (block.causal && (nearest < 0 || (block.window > 0 && nearest + kLanes > block.window))) {
    const auto distance = hn::Iota(kI32, 0) + hn::Set(kI32, static_cast<int32_t>(nearest));
    const auto limit = hn::Set(kI32, block.window > 0 ? static_cast<int32_t>(block.window) : INT32_MAX);
    const auto visible = hn::AndNot(distance < hn::Zero(kI32), distance < limit);
    score.value = hn::IfThenElse(hn::RebindMask(kF32, visible), score.value, splat(-kInfinity));
  }
  return score;
}

void weigh_scores(const ScoreBlock& given, float* partial, int64_t depth) {
  const ScoreBlock block = given;  // a copy that no store can alias
  for (int64_t query = 0; query < block.queries; query += kLanes) {
    float* const column = block.scores + query;
    const Vector before = load(block.largest + query);
    Vector largest = before;
    for (int64_t key = 0; key < block.keys; ++key) {
      const Vector score = finish_scores(block, key, query).value;
      store(score, column + key * kPanelCols);
      largest = hn::Max(largest, score);
    }
    Vector sum = zeros();
    for (int64_t key = 0; key < block.keys; ++key) {
      const Vector weight = exp_of_negative(load(column + key * kPanelCols) - largest);
      store(weight, column + key * kPanelCols);
      sum = sum + weight;
    }
    const Vector shrink = exp_of_negative(before - largest);
    store(largest, block.largest + query);
    store(hn::MulAdd(load(block.sum + query), shrink, sum), block.sum + query);
    for (int64_t row = 0; row < depth; ++row) {
      store(load(partial + row * kPanelCols + query) * shrink, partial + row * kPanelCols + query);
    }
  }
}

void differentiate_scores(const ScoreBlock& given, float* gradient, const float* expected, float* d_bias) {
  const ScoreBlock block = given;
  for (int64_t query = 0; query < block.queries; query += kLanes) {
    const int64_t left = block.queries - query;
    const Vector largest = load(block.largest + query, left);
    const Vector inverse = splat(1) / load(block.sum + query, left);
    const Vector mean = load(expected + query, left);
    for (int64_t key = 0; key < block.keys; ++key) {
      const int64_t index = key * kPanelCols + query;
      const Curve score = finish_scores(block, key, query);
      const Vector probability = first_lanes(exp_of_negative(score.value - largest) * inverse, left, zeros());
      const Vector d_score = probability * (load(gradient + index) - mean);
      if (d_bias) store(load(d_bias + query - key) + d_score, d_bias + query - key);
      store(probability, block.scores + index);
      store(d_score * score.slope, gradient + index);
    }
  }
}

}  // namespace upcast::kernels::cpu::HWY_NAMESPACE
