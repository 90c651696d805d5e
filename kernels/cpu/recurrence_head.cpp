#include "kernels/cpu/recurrence_head.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace upcast::kernels::cpu {
namespace {

constexpr int64_t kMostMatrices = 24;
constexpr int64_t kRowMultiple = 16;  // of every instruction set's lanes

// Decays soon become subnormal, which many CPUs multiply a hundred times slower.
float flushed(float decay) {
  return decay < 0x1p-50F ? 0 : decay;
}

}  // namespace

void scale_rows(View to, View from, const float* factors, int64_t width) {
  for (int64_t row = 0; row < kChunk; ++row) {
    for (int64_t col = 0; col < width; ++col) to[row][col] = factors[row] * from[row][col];
  }
}

void weigh_pairs(View to, View dots, const RecurrenceHead& head, bool below_diagonal) {
  for (int64_t i = 0; i < kChunk; ++i) {
    const int64_t end = below_diagonal ? i : i + 1;
    for (int64_t j = 0; j < end; ++j) to[i][j] = dots[i][j] * head.decays[i][j] * head.rates[j];
    std::fill(to[i] + end, to[i] + kChunk, 0.0F);
  }
}

RecurrenceHead::RecurrenceHead(const RecurrenceTensors& inputs, const RecurrenceSpec& spec, int64_t task,
                               bool keeps_states)
    : place(*spec.examples, task / inputs.v.size(1), task % inputs.v.size(1)),
      key_dim(inputs.k.size(2)),
      value_dim(inputs.v.size(2)),
      delta(spec.delta),
      readers(delta ? 2 * kChunk : kChunk),
      inputs_(inputs),
      heads_(inputs.v.size(1)),
      keys_(*spec.examples, task / heads_, place.head / (heads_ / inputs.k.size(1))),
      keeps_states_(keeps_states) {
  thread_local Scratch scratch;
  const int64_t side = round_up(std::max({key_dim, value_dim, 2 * kChunk}), kRowMultiple);
  const int64_t stride = round_up(value_dim, kRowMultiple);
  const int64_t of_states = (keeps_states ? chunks() : 1) * key_dim * stride;
  const int64_t size = of_states + kMostMatrices * side * side;
  states_ = {scratch.floats(size), stride};
  next_ = states_.data + of_states;
  end_ = states_.data + size;
  std::fill_n(states_.data, key_dim * stride, 0.0F);

  qk = new_matrix(2 * kChunk, key_dim);
  dots = new_matrix(readers, kChunk);
  decays = new_matrix(kChunk, kChunk);
  inverse = new_matrix(kChunk, kChunk);
  written = new_matrix(kChunk, value_dim);
  writers = new_matrix(kChunk, key_dim);
  transposed_keys_ = new_matrix(key_dim, kChunk);
  residuals_ = new_matrix(kChunk, value_dim);
}

View RecurrenceHead::new_matrix(int64_t rows, int64_t cols) {
  const int64_t stride = round_up(cols, kRowMultiple);
  TORCH_INTERNAL_ASSERT(rows * stride <= end_ - next_);
  return {std::exchange(next_, std::fill_n(next_, rows * stride, 0.0F)), stride};
}

void RecurrenceHead::read(const Rows& from, int64_t chunk, int64_t width, View to) const {
  const Stored source = stored(from.at(chunk * kChunk));
  const int64_t count = tokens_in(chunk);
  for (int64_t token = 0; token < count; ++token) simd().decode(source, token, 0, width, to[token]);
  std::fill(to[count], to[kChunk], 0.0F);
}

void RecurrenceHead::write(View from, int64_t chunk, int64_t width, const Rows& to) const {
  for (int64_t token = 0; token < tokens_in(chunk); ++token)
    simd().encode(from[token], width, to.bf16 ? at::kBFloat16 : at::kFloat,
                  to.at(chunk * kChunk + token).data);
}

void RecurrenceHead::weigh(int64_t chunk) {
  const float* const log_decay = floats_of(inputs_.log_decay);
  const float* const rate = floats_of(inputs_.rate);
  for (int64_t i = 0; i < kChunk; ++i) {
    const bool exists = i < tokens_in(chunk);
    const float decay = exists ? flushed(std::exp(log_decay[index_of(chunk, i)])) : 1;
    rates[i] = exists ? rate[index_of(chunk, i)] : 0;
    from_start[i] = flushed(i == 0 ? decay : from_start[i - 1] * decay);
    for (int64_t j = 0; j < i; ++j) decays[i][j] = flushed(decays[i - 1][j] * decay);
    decays[i][i] = 1;
  }
}

// Forward substitution, a row of the inverse at a time.
void RecurrenceHead::solve() {
  weigh_pairs(inverse, dots.from(kChunk), *this, /*below_diagonal=*/true);
  for (int64_t i = 0; i < kChunk; ++i) {
    std::array<float, kChunk> row{};
    for (int64_t j = 0; j < i; ++j) {
      const float weight = inverse[i][j];
      for (int64_t col = 0; col < kChunk; ++col) row[col] -= weight * inverse[j][col];
    }
    row[i] = 1;
    std::ranges::copy(row, inverse[i]);
  }
}

void RecurrenceHead::start(int64_t chunk) {
  const View keys = qk.from(kChunk);
  read(keys_.in(inputs_.q), chunk, key_dim, qk);
  read(keys_.in(inputs_.k), chunk, key_dim, keys);
  read(place.in(inputs_.v), chunk, value_dim, delta ? residuals_ : written);
  weigh(chunk);
  simd().transpose(keys.rows(), kChunk, key_dim, transposed_keys_.data, transposed_keys_.stride);
  multiply_views(dots, qk, transposed_keys_, readers, key_dim, kChunk, 1, false);

  if (delta) {
    solve();
    if (chunk > 0) {
      scale_rows(writers, keys, from_start.data(), key_dim);
      multiply_views(residuals_, writers, state(chunk), kChunk, key_dim, value_dim, -1, true);
    }
    multiply_views(written, inverse, residuals_, kChunk, kChunk, value_dim, 1, false);
  }
  std::array<float, kChunk> to_end{};
  for (int64_t j = 0; j < kChunk; ++j) to_end[j] = decays[kChunk - 1][j] * rates[j];
  scale_rows(writers, keys, to_end.data(), key_dim);
}

void RecurrenceHead::advance(int64_t chunk) const {
  if (chunk + 1 == chunks()) return;
  const View before = state(chunk);
  const View after = state(chunk + 1);
  const float decay = from_start.back();
  for (int64_t i = 0; i < key_dim * before.stride; ++i) after.data[i] = decay * before.data[i];
  multiply_views(after, writers.t(), written, key_dim, kChunk, value_dim, 1, true);
}

}  // namespace upcast::kernels::cpu
