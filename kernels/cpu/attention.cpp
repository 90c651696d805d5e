// Flash attention, with one task per example and head. A task packs that head's keys and values. Then it runs
// an online softmax for a panel of queries at a time, over the blocks of keys that they can see. Per-query
// data is transposed, a SIMD lane per query, which is the layout that the GEMM micro-kernel reads and writes.
#include <algorithm>
#include <limits>

#include "kernels/cpu/attention_head.h"
#include "kernels/cpu/cpu.h"
#include "kernels/reference/reference.h"

namespace upcast::kernels::cpu {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

// `stats` is fp32 [2, heads, tokens]: each query's largest score, and its sum of exp(score - largest). Folded
// into one log-sum-exp, they would lose the sum's digits when scores are large.
float* stats_of(const at::Tensor& stats, int which, const Place& queries) {
  return floats_of(stats) + (which * stats.size(1) + queries.head) * stats.size(2) + queries.first;
}

// `sinks` may be null.
void forward_head(AttentionHead head, const at::Tensor& q, const float* sinks,
                  const AttentionResult& result) {
  const View rows = head.new_rows();
  const View q_lanes = head.new_lanes();
  const View out_lanes = head.new_lanes();
  const View scores = head.new_lanes();
  const View rounded_scores = head.new_lanes();
  float* const largest = head.new_lanes().data;
  float* const sum = largest + head.panel;
  const Rows q_in = head.queries.in(q);
  const Rows out = head.queries.in(result.out);

  for (int64_t first = 0; first < head.queries.count; first += head.panel) {
    const int64_t count = std::min(head.panel, head.queries.count - first);
    head.to_lanes(head.read(q_in.at(first), count, 1, rows), count, q_lanes);
    head.prefetch_rows(q_in.at(first + count), std::min(head.panel, head.queries.count - first - count));
    head.prefetch_rows(out.at(first), count);
    // Finite, so that a fully masked block gets the weight exp(-inf), and not exp(-inf + inf).
    std::fill_n(largest, head.panel, std::max(sinks ? sinks[head.queries.head] : kLowest, kLowest));
    std::fill_n(sum, head.panel, sinks ? 1.0F : 0.0F);

    const ScoreBlock running{.scores = scores.data, .largest = largest, .sum = sum};
    head.for_each_block(first, count, q_lanes, running,
                        [&](const ScoreBlock& block, int64_t key, bool is_first) {
                          simd().weigh_scores(block, out_lanes.data, is_first ? 0 : head.dim);
                          head.multiply(out_lanes, head.v.down.from(head.words(key)).t(),
                                        head.score_forms(scores, block.keys, rounded_scores).down, head.dim,
                                        block.keys, head.whole_vectors(count), 1, !is_first);
                        });

    std::copy_n(largest, count, stats_of(result.saved[0], 0, head.queries) + first);
    std::copy_n(sum, count, stats_of(result.saved[0], 1, head.queries) + first);
    for (int64_t i = 0; i < count; ++i) sum[i] = 1 / sum[i];
    for (int64_t d = 0; d < head.dim; ++d) {
      for (int64_t i = 0; i < count; ++i) out_lanes.from(d).data[i] *= sum[i];
    }
    head.write(out_lanes, count, rows, out.at(first));
  }
}

// A task's partial gradients of what it shares with other tasks. They are reduced afterwards, in
// a fixed order.
struct SharedGradients {
  View d_k;  // [keys, dim]
  View d_v;
  float* d_bias;  // laid out like the task's bias, or null
};

void backward_head(AttentionHead& head, const at::Tensor& q, const at::Tensor& d_q, const at::Tensor& d_out,
                   const AttentionResult& result, float scale, const SharedGradients& shared) {
  const View q_buffer = head.new_rows();
  const View d_buffer = head.new_rows();
  const View spare_rows = head.new_rows();
  const View q_lanes = head.new_lanes();
  const View d_lanes = head.new_lanes();
  const View out_lanes = head.new_lanes();
  const View d_q_lanes = head.new_lanes();
  const View scores = head.new_lanes();
  const View d_scores = head.new_lanes();
  const View rounded_scores = head.new_lanes();
  float* const expected = head.new_lanes().data;
  const std::array inputs{head.queries.in(q), head.queries.in(d_out), head.queries.in(result.out)};
  const float d_scale = head.fp16_scale(d_out, head.queries);
  std::fill_n(shared.d_k.data, head.keys.count * head.dim, 0.0F);
  std::fill_n(shared.d_v.data, head.keys.count * head.dim, 0.0F);

  for (int64_t first = 0; first < head.queries.count; first += head.panel) {
    const int64_t count = std::min(head.panel, head.queries.count - first);
    const int64_t lanes = head.whole_vectors(count);
    const Forms q_rows = head.read(inputs[0].at(first), count, 1, q_buffer);
    const Forms d_rows = head.read(inputs[1].at(first), count, d_scale, d_buffer);
    head.to_lanes(q_rows, count, q_lanes);
    head.to_lanes(d_rows, count, d_lanes);
    head.to_lanes(head.read(inputs[2].at(first), count, std::nullopt, spare_rows), count, out_lanes);
    simd().dot_lanes(d_lanes.data, out_lanes.data, head.words(head.dim), count, head.pairs, expected);
    for (const Rows& rows : inputs) {
      head.prefetch_rows(rows.at(first + count), std::min(head.panel, head.queries.count - first - count));
    }
    head.prefetch_rows(head.queries.in(d_q).at(first), count);

    const ScoreBlock saved{.scores = scores.data,
                           .largest = stats_of(result.saved[0], 0, head.queries) + first,
                           .sum = stats_of(result.saved[0], 1, head.queries) + first};
    head.for_each_block(
        first, count, q_lanes, saved, [&](const ScoreBlock& block, int64_t key, bool is_first) {
          head.multiply(d_scores, head.v.across.from(key), d_lanes, block.keys, head.dim, lanes, 1, false);
          simd().differentiate_scores(
              block, d_scores.data, expected,
              shared.d_bias ? shared.d_bias + head.bias_index(block.distance) : nullptr);
          head.multiply(shared.d_v.from(key), head.score_forms(scores, block.keys, rounded_scores).across,
                        d_rows.down, block.keys, count, head.dim, 1, true);
          const Forms d_dots = head.score_forms(d_scores, block.keys, rounded_scores);
          head.multiply(shared.d_k.from(key), d_dots.across, q_rows.down, block.keys, count, head.dim, scale,
                        true);
          head.multiply(d_q_lanes, head.k.down.from(head.words(key)).t(), d_dots.down, head.dim, block.keys,
                        lanes, scale, !is_first);
        });
    head.write(d_q_lanes, count, spare_rows, head.queries.in(d_q).at(first));
  }
}

int64_t task_count(const Qkv& inputs, const AttentionSpec& spec) {
  return std::max<int64_t>(0, std::ssize(spec.queries->offsets) - 1) * inputs.q.size(1);
}

}  // namespace

AttentionResult attention_forward(Context& /*context*/, const Qkv& inputs, const AttentionSpec& spec) {
  AttentionResult result{.out = allocate(inputs.q.sizes(), inputs.q.options()),
                         .saved = {allocate({2, inputs.q.size(1), inputs.q.size(0)}, at::kFloat)}};
  for_each_task(task_count(inputs, spec), [&](int64_t task) {
    forward_head(AttentionHead(inputs, spec, task), inputs.q, floats_of(spec.sinks), result);
  });
  return result;
}

Qkv attention_backward(Context& /*context*/, const at::Tensor& d_bias, const at::Tensor& d_out,
                       const Qkv& inputs, const AttentionResult& result, const AttentionSpec& spec) {
  Qkv gradients = reference::empty_like(inputs);
  const int64_t heads = inputs.q.size(1);
  const int64_t tokens = inputs.k.size(0);
  const int64_t dim = inputs.q.size(2);
  const at::Tensor d_k = allocate({heads, tokens, dim}, at::kFloat);
  const at::Tensor d_v = allocate({heads, tokens, dim}, at::kFloat);
  std::vector<std::vector<float>> d_biases(task_count(inputs, spec));
  for_each_task(std::ssize(d_biases), [&](int64_t index) {
    AttentionHead head(inputs, spec, index);
    if (d_bias.defined()) d_biases[index].resize(head.bias_count() + simd().lanes);
    const int64_t start = (head.queries.head * tokens + head.keys.first) * dim;
    backward_head(head, inputs.q, gradients.q, d_out, result, spec.scale,
                  {{floats_of(d_k) + start, dim},
                   {floats_of(d_v) + start, dim},
                   d_bias.defined() ? d_biases[index].data() : nullptr});
  });
  sum_over_group(d_k, gradients.k);
  sum_over_group(d_v, gradients.v);
  if (spec.d_sinks.defined()) {
    const at::Tensor& stats = result.saved[0];
    reference::add_sink_gradients(spec, spec.sinks.sub(stats[0].t()).exp_().div_(stats[1].t()), d_out,
                                  result.out);
  }
  if (!d_bias.defined()) return gradients;
  auto sums = d_bias.accessor<float, 2>();
  for (int64_t index = 0; index < std::ssize(d_biases); ++index) {
    const int64_t last = d_bias.size(1) / 2 + Place(*spec.keys, index / heads, 0).count - 1;
    for (int64_t i = 0; i < std::ssize(d_biases[index]) - simd().lanes; ++i) {
      sums[index % heads][last - i] += d_biases[index][i];
    }
  }
  return gradients;
}

}  // namespace upcast::kernels::cpu
