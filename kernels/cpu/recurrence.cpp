// The recurrence in chunks, with one task per example and head. kernels/recurrence.h has the equations.
#include <numeric>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/recurrence_head.h"

namespace upcast::kernels::cpu {
namespace {

int64_t task_count(const RecurrenceTensors& inputs, const RecurrenceSpec& spec) {
  return std::max<int64_t>(0, std::ssize(spec.examples->offsets) - 1) * inputs.v.size(1);
}

void forward_head(RecurrenceHead head, const at::Tensor& result) {
  const View mixer = head.new_matrix(kChunk, kChunk);
  const View out = head.new_matrix(kChunk, head.value_dim);
  for (int64_t chunk = 0; chunk < head.chunks(); ++chunk) {
    head.start(chunk);
    if (chunk > 0) {
      multiply_views(out, head.qk, head.state(chunk), kChunk, head.key_dim, head.value_dim, 1, false);
      scale_rows(out, out, head.from_start.data(), head.value_dim);
    }
    weigh_pairs(mixer, head.dots, head, /*below_diagonal=*/false);
    multiply_views(out, mixer, head.written, kChunk, kChunk, head.value_dim, 1, chunk > 0);
    head.write(out, chunk, head.value_dim, head.place.in(result));
    head.advance(chunk);
  }
}

// In eight running sums, which the compiler may keep in a vector.
float dot(const float* a, const float* b, int64_t count) {
  std::array<float, 8> sums{};
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    for (int lane = 0; lane < 8; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  return std::inner_product(a + i, a + count, b + i, std::accumulate(sums.begin(), sums.end(), 0.0F));
}

// One head's backward. Tokens read the state through their queries, and with `delta` through their keys. Each
// matrix of `readers` rows has the two one above the other.
class Backward {
 public:
  Backward(const RecurrenceTensors& inputs, const RecurrenceSpec& spec, int64_t task)
      : head_(inputs, spec, task, /*keeps_states=*/true),
        keys_(head_.key_dim),
        values_(head_.value_dim),
        d_state_(head_.new_matrix(keys_, values_)),
        d_reads_(head_.new_matrix(2 * kChunk, values_)),
        d_values_(head_.new_matrix(kChunk, values_)),
        d_mixers_(head_.new_matrix(2 * kChunk, kChunk)),
        d_qk_(head_.new_matrix(2 * kChunk, keys_)),
        d_writers_(head_.new_matrix(kChunk, keys_)),
        transposed_(head_.new_matrix(values_, std::max(keys_, kChunk))) {}

  // `shares` has the gradients of q and k as fp32 [heads, tokens, key_dim].
  void run(const RecurrenceTensors& gradients, const std::array<at::Tensor, 2>& shares,
           const at::Tensor& d_out) {
    for (int64_t chunk = 0; chunk + 1 < head_.chunks(); ++chunk) {
      head_.start(chunk);
      head_.advance(chunk);
    }
    for (int64_t chunk = head_.chunks() - 1; chunk >= 0; --chunk) {
      head_.start(chunk);
      head_.read(head_.place.in(d_out), chunk, values_, d_reads_);
      d_rates_ = d_log_decays_ = {};
      find_values();
      through_states(chunk);
      through_mixers();
      if (chunk > 0) pass_state_back();

      head_.write(d_values_, chunk, values_, head_.place.in(gradients.v));
      for (const int64_t which : {0, 1}) {
        head_.write(
            d_qk_.from(which * kChunk), chunk, keys_,
            Rows{floats_of(shares[which]), keys_}.at(head_.place.head * d_out.size(0) + head_.place.first));
      }
      for (int64_t token = 0; token < head_.tokens_in(chunk); ++token) {
        floats_of(gradients.rate)[head_.index_of(chunk, token)] = d_rates_[token];
        floats_of(gradients.log_decay)[head_.index_of(chunk, token)] = d_log_decays_[token];
      }
    }
  }

 private:
  // out = a b^T, for a `b` of `rows` rows of values.
  void multiply_transposed(View out, View a, View b, int64_t m, int64_t rows) const {
    simd().transpose(b.rows(), rows, values_, transposed_.data, transposed_.stride);
    multiply_views(out, a, transposed_, m, values_, rows, 1, false);
  }

  // dV = (I + L)^-T (M^T dOut + writers dS). The keys' reads have its negative for their gradient.
  void find_values() {
    const View d_written = head_.delta ? d_reads_.from(kChunk) : d_values_;
    weigh_pairs(d_mixers_, head_.dots, head_, /*below_diagonal=*/false);
    multiply_views(d_written, d_mixers_.t(), d_reads_, kChunk, kChunk, values_, 1, false);
    multiply_views(d_written, head_.writers, d_state_, kChunk, keys_, values_, 1, true);
    if (!head_.delta) return;
    multiply_views(d_values_, head_.inverse.t(), d_written, kChunk, kChunk, values_, 1, false);
    std::transform(d_values_[0], d_values_[kChunk], d_written[0], std::negate());
  }

  // What reading the state before the chunk, and writing the one after, give. A token's decay acts on every
  // read from it on, on every write before it, and on the state that passes through.
  void through_states(int64_t chunk) {
    const View state = head_.state(chunk);
    multiply_transposed(d_qk_, d_reads_, state, head_.readers, keys_);
    std::fill(d_qk_[head_.readers], d_qk_[2 * kChunk], 0.0F);
    multiply_transposed(d_writers_, head_.written, d_state_, kChunk, keys_);

    float sum = 0;
    for (int64_t row = 0; row < keys_; ++row) sum += dot(state[row], d_state_[row], values_);
    sum *= head_.from_start.back();
    for (int64_t row = 0; row < head_.readers; row += kChunk)
      scale_rows(d_qk_.from(row), d_qk_.from(row), head_.from_start.data(), keys_);
    for (int64_t i = kChunk - 1; i >= 0; --i) {
      for (int64_t row = i; row < head_.readers; row += kChunk) sum += dot(d_qk_[row], head_.qk[row], keys_);
      d_log_decays_[i] = sum;
    }

    sum = 0;
    for (int64_t j = 0; j < kChunk; ++j) {
      const float to_end = head_.decays[kChunk - 1][j];
      d_rates_[j] = to_end * dot(d_writers_[j], head_.qk[kChunk + j], keys_);
      d_log_decays_[j] += sum;
      sum += d_rates_[j] * head_.rates[j];
      const float weight = to_end * head_.rates[j];
      for (int64_t col = 0; col < keys_; ++col) d_qk_[kChunk + j][col] += weight * d_writers_[j][col];
    }
  }

  // What M and L give. A token's decay acts on each pair of an earlier token and one from it on.
  void through_mixers() {
    multiply_transposed(d_mixers_, d_reads_, head_.written, head_.readers, kChunk);
    std::array<float, kChunk> of_later{};  // of each column's rate, from the rows so far
    for (int64_t i = kChunk - 1; i >= 0; --i) {
      for (int64_t row = i; row < head_.readers; row += kChunk) {
        const int64_t end = row == i ? i + 1 : i;
        for (int64_t j = 0; j < end; ++j)
          of_later[j] += d_mixers_[row][j] * head_.dots[row][j] * head_.decays[i][j];
      }
      d_log_decays_[i] += dot(of_later.data(), head_.rates.data(), i);
    }
    for (int64_t j = 0; j < kChunk; ++j) d_rates_[j] += of_later[j];

    for (int64_t row = 0; row < head_.readers; row += kChunk)
      weigh_pairs(d_mixers_.from(row), d_mixers_.from(row), head_, /*below_diagonal=*/row > 0);
    multiply_views(d_qk_, d_mixers_, head_.qk.from(kChunk), head_.readers, kChunk, keys_, 1, true);
    multiply_views(d_qk_.from(kChunk), d_mixers_.t(), head_.qk, kChunk, head_.readers, keys_, 1, true);
  }

  void pass_state_back() {
    const float decay = head_.from_start.back();
    for (int64_t i = 0; i < keys_ * d_state_.stride; ++i) d_state_.data[i] *= decay;
    for (int64_t row = 0; row < head_.readers; row += kChunk)
      scale_rows(d_reads_.from(row), d_reads_.from(row), head_.from_start.data(), values_);
    multiply_views(d_state_, head_.qk.t(), d_reads_, keys_, head_.readers, values_, 1, true);
  }

  RecurrenceHead head_;
  int64_t keys_;  // the widths of a head
  int64_t values_;
  View d_state_;  // of the state after the chunk
  View d_reads_;
  View d_values_;
  View d_mixers_;
  View d_qk_;
  View d_writers_;
  View transposed_;
  std::array<float, kChunk> d_rates_{};
  std::array<float, kChunk> d_log_decays_{};
};

}  // namespace

at::Tensor recurrence_forward(Context& /*context*/, const RecurrenceTensors& inputs,
                              const RecurrenceSpec& spec) {
  at::Tensor out = allocate(inputs.v.sizes(), inputs.v.options());
  for_each_task(task_count(inputs, spec), [&](int64_t task) {
    forward_head(RecurrenceHead(inputs, spec, task, /*keeps_states=*/false), out);
  });
  return out;
}

void recurrence_backward(Context& /*context*/, const RecurrenceTensors& gradients, const at::Tensor& d_out,
                         const RecurrenceTensors& inputs, const RecurrenceSpec& spec) {
  const std::vector<int64_t> shape = {inputs.v.size(1), inputs.k.size(0), inputs.k.size(2)};
  const std::array shares{allocate(shape, at::kFloat), allocate(shape, at::kFloat)};
  for_each_task(task_count(inputs, spec),
                [&](int64_t task) { Backward(inputs, spec, task).run(gradients, shares, d_out); });
  sum_over_group(shares[0], gradients.q);
  sum_over_group(shares[1], gradients.k);
}

}  // namespace upcast::kernels::cpu
