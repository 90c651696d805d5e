// Flash attention with one task per example and head. A task holds that head's keys and values in fp32, and
// takes a panel of queries at a time through the blocks of keys that it can see. Whatever belongs to a query
// is stored transposed, one lane each, which is the layout that the product's tile both reads and writes.
#include <ATen/ops/empty.h>

#include <algorithm>
#include <limits>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/work.h"

namespace upcast::kernels::cpu {
namespace {

constexpr int64_t kKeyBlock = 96;
constexpr int64_t kFloatBytes = sizeof(float);

// fp32 [rows, cols] with any strides.
struct View {
  float* data;
  int64_t stride;
  int64_t col_stride = 1;

  View t() const { return {data, col_stride, stride}; }
  View from(int64_t row) const { return {data + row * stride, stride, col_stride}; }
  Rows rows() const { return {data, stride}; }
};

// out [m, n] = alpha a [m, k] b [k, n], added to `out` or not. The rows of b are padded to whole vectors.
void multiply(View out, View a, View b, int64_t m, int64_t k, int64_t n, float alpha, bool accumulate) {
  simd().multiply({.rows = m,
                   .cols = n,
                   .depth = k,
                   .a = a.data,
                   .a_row_stride = a.stride * kFloatBytes,
                   .a_depth_stride = a.col_stride * kFloatBytes,
                   .b = b.data,
                   .b_panel_stride = simd().panel_cols * kFloatBytes,
                   .b_depth_stride = b.stride * kFloatBytes,
                   .alpha = alpha,
                   .addend = accumulate ? out.rows() : Rows{},
                   .out = out.rows()});
}

// One example's tokens, and one head of them.
struct Place {
  int64_t first;
  int64_t count;
  int64_t head;

  Rows in(const at::Tensor& tensor) const { return rows_of(tensor).at(first, head * tensor.size(2)); }
};

Place place_of(const Segments& segments, int64_t example, int64_t head) {
  return {segments.offsets[example], segments.offsets[example + 1] - segments.offsets[example], head};
}

// What forward and backward share of one task.
class HeadTask {
 public:
  HeadTask(const Qkv& inputs, const AttentionSpec& spec, int64_t task)
      : example(task / inputs.q.size(1)),
        queries(place_of(*spec.queries, example, task % inputs.q.size(1))),
        keys(place_of(*spec.keys, example, queries.head / (inputs.q.size(1) / inputs.k.size(1)))),
        dim(inputs.q.size(2)),
        padded_dim(round_up(dim, simd().lanes)),
        panel(simd().panel_cols),
        spec_(spec) {
    thread_local Scratch key_scratch;
    thread_local Scratch value_scratch;
    k = {key_scratch.floats(keys.count * padded_dim), padded_dim};
    v = {value_scratch.floats(keys.count * padded_dim), padded_dim};
    read(keys.in(inputs.k), keys.count, 1, k);
    read(keys.in(inputs.v), keys.count, fp16_scale(inputs.v, keys), v);
    if (spec.bias.defined()) read_bias();
  }

  // For one example of `tensor`, over all heads.
  float fp16_scale(const at::Tensor& tensor, const Place& place) const {
    if (spec_.operand_dtype != at::kHalf) return 1;
    const Rows rows = rows_of(tensor).at(place.first);
    float largest = 0;
    for (int64_t t = 0; t < place.count; ++t) {
      const float found = simd().largest(static_cast<const float*>(rows.at(t).data), tensor.size(1) * dim);
      simd().raise_largest(&found, 1, &largest);
    }
    return row_scale(largest, RowScaling::fp16);
  }

  // Rows of one head as operands.
  void read(const Rows& from, int64_t count, float scale, View to) const {
    const Stored source = stored(from);
    for (int64_t t = 0; t < count; ++t) {
      float* const row = to.from(t).data;
      simd().decode(source, t, 0, dim, row);
      if (spec_.operand_dtype == at::kHalf) simd().round_scaled(row, dim, at::kHalf, &scale, 0);
      std::fill(row + dim, row + padded_dim, 0.0F);
    }
  }

  // Writes lanes [dim, panel] as `count` rows, through `buffer` [panel, padded_dim].
  void write(View lanes, int64_t count, View buffer, const Rows& to) const {
    simd().transpose(lanes.rows(), dim, count, buffer.data, buffer.stride);
    for (int64_t t = 0; t < count; ++t) {
      simd().encode(buffer.from(t).data, dim, to.bf16 ? at::kBFloat16 : at::kFloat, to.at(t).data);
    }
  }

  // Calls body(block, first key) for each block of keys that the queries see, with its scores computed.
  template <class Body>
  void for_each_block(int64_t first, int64_t count, View q_lanes, ScoreBlock block, const Body& body) const {
    const bool windowed = spec_.causal && spec_.window > 0 && spec_.window < queries.count;
    const int64_t begin = windowed ? std::max<int64_t>(0, first - spec_.window + 1) : 0;
    const int64_t end = spec_.causal ? std::min(keys.count, first + count) : keys.count;
    block.queries = count;
    block.causal = spec_.causal;
    block.window = windowed ? spec_.window : 0;
    block.softcap = spec_.softcap;
    for (int64_t key = begin; key < end; key += kKeyBlock) {
      block.keys = std::min(kKeyBlock, end - key);
      block.distance = first - key;
      block.bias = bias_ ? bias_ + bias_index(block.distance) : nullptr;
      multiply({block.scores, panel}, k.from(key), q_lanes, block.keys, dim, whole(count), spec_.scale,
               false);
      body(block, key, key == begin);
    }
  }

  int64_t whole(int64_t count) const { return round_up(count, simd().lanes); }

  // A task's bias is indexed by query - key, the reverse of the operation's, and padded by a vector.
  int64_t bias_index(int64_t distance) const { return distance + keys.count - 1; }
  int64_t bias_count() const { return queries.count + keys.count - 1; }

  const int64_t example;
  const Place queries;
  const Place keys;
  const int64_t dim;
  const int64_t padded_dim;
  const int64_t panel;
  View k{};
  View v{};

 private:
  void read_bias() {
    thread_local Scratch scratch;
    bias_ = scratch.floats(bias_count() + simd().lanes);
    const auto bias = spec_.bias.accessor<float, 2>()[queries.head];
    const int64_t last = bias.size(0) / 2 + keys.count - 1;
    for (int64_t i = 0; i < bias_count(); ++i) bias_[i] = bias[last - i];
    std::fill_n(bias_ + bias_count(), simd().lanes, 0.0F);
  }

  const AttentionSpec& spec_;
  float* bias_ = nullptr;
};

// Cuts a thread's scratch into buffers of one panel of queries.
class PanelBuffers {
 public:
  PanelBuffers(const HeadTask& task, int64_t count)
      : task_(task), each_(task.panel * std::max(task.padded_dim, kKeyBlock)) {
    thread_local Scratch scratch;
    next_ = scratch.floats(count * each_);
  }

  View lanes() { return {std::exchange(next_, next_ + each_), task_.panel}; }      // [dim or keys, panel]
  View rows() { return {std::exchange(next_, next_ + each_), task_.padded_dim}; }  // [panel, padded_dim]

 private:
  const HeadTask& task_;
  int64_t each_;
  float* next_;
};

// `stats` is fp32 [2, heads, tokens]: each query's largest score, and its sum of exp(score - largest). As one
// logarithm they would lose the sum's digits when scores are large.
float* stats_of(const at::Tensor& stats, int which, const Place& queries) {
  return floats_of(stats) + (which * stats.size(1) + queries.head) * stats.size(2) + queries.first;
}

void forward_head(const HeadTask& task, const at::Tensor& q, const AttentionResult& result) {
  PanelBuffers buffers(task, 5);
  const View rows = buffers.rows();
  const View q_lanes = buffers.lanes();
  const View out_lanes = buffers.lanes();
  const View scores = buffers.lanes();
  float* const largest = buffers.lanes().data;
  float* const sum = largest + task.panel;
  for (int64_t first = 0; first < task.queries.count; first += task.panel) {
    const int64_t count = std::min(task.panel, task.queries.count - first);
    task.read(task.queries.in(q).at(first), count, 1, rows);
    simd().transpose(rows.rows(), count, task.dim, q_lanes.data, task.panel);
    // Finite, so that a block that a query cannot see weighs exp(-inf) and not exp(-inf + inf).
    std::fill_n(largest, task.panel, std::numeric_limits<float>::lowest());
    std::fill_n(sum, task.panel, 0.0F);
    task.for_each_block(first, count, q_lanes, {.scores = scores.data, .largest = largest, .sum = sum},
                        [&](const ScoreBlock& block, int64_t key, bool is_first) {
                          simd().weigh_scores(block, out_lanes.data, is_first ? 0 : task.dim);
                          multiply(out_lanes, task.v.from(key).t(), scores, task.dim, block.keys,
                                   task.whole(count), 1, !is_first);
                        });
    std::copy_n(largest, count, stats_of(result.saved[0], 0, task.queries) + first);
    std::copy_n(sum, count, stats_of(result.saved[0], 1, task.queries) + first);
    for (int64_t i = 0; i < count; ++i) sum[i] = 1 / sum[i];
    for (int64_t d = 0; d < task.dim; ++d) {
      for (int64_t i = 0; i < count; ++i) out_lanes.from(d).data[i] *= sum[i];
    }
    task.write(out_lanes, count, rows, task.queries.in(result.out).at(first));
  }
}

// What a task adds to gradients that it shares with others. These are summed afterwards, in a fixed order.
struct SharedGradients {
  View d_k;  // [keys, dim]
  View d_v;
  float* d_bias;  // laid out like the task's bias, or null
};

void backward_head(const HeadTask& task, const at::Tensor& q, const at::Tensor& d_q, const at::Tensor& d_out,
                   const AttentionResult& result, float scale, const SharedGradients& shared) {
  PanelBuffers buffers(task, 10);
  const View q_rows = buffers.rows();
  const View d_rows = buffers.rows();
  const View spare_rows = buffers.rows();
  const View q_lanes = buffers.lanes();
  const View d_lanes = buffers.lanes();
  const View out_lanes = buffers.lanes();
  const View d_q_lanes = buffers.lanes();
  const View scores = buffers.lanes();
  const View d_scores = buffers.lanes();
  float* const expected = buffers.lanes().data;
  const float d_scale = task.fp16_scale(d_out, task.queries);
  const Stored out = stored(task.queries.in(result.out));
  std::fill_n(shared.d_k.data, task.keys.count * task.dim, 0.0F);
  std::fill_n(shared.d_v.data, task.keys.count * task.dim, 0.0F);

  for (int64_t first = 0; first < task.queries.count; first += task.panel) {
    const int64_t count = std::min(task.panel, task.queries.count - first);
    task.read(task.queries.in(q).at(first), count, 1, q_rows);
    task.read(task.queries.in(d_out).at(first), count, d_scale, d_rows);
    for (int64_t t = 0; t < count; ++t) simd().decode(out, first + t, 0, task.dim, spare_rows.from(t).data);
    simd().transpose(q_rows.rows(), count, task.dim, q_lanes.data, task.panel);
    simd().transpose(d_rows.rows(), count, task.dim, d_lanes.data, task.panel);
    simd().transpose(spare_rows.rows(), count, task.dim, out_lanes.data, task.panel);
    simd().dot_lanes(d_lanes.data, out_lanes.data, task.dim, count, expected);

    const ScoreBlock saved{.scores = scores.data,
                           .largest = stats_of(result.saved[0], 0, task.queries) + first,
                           .sum = stats_of(result.saved[0], 1, task.queries) + first};
    task.for_each_block(
        first, count, q_lanes, saved, [&](const ScoreBlock& block, int64_t key, bool is_first) {
          multiply(d_scores, task.v.from(key), d_lanes, block.keys, task.dim, task.whole(count), 1, false);
          simd().differentiate_scores(
              block, d_scores.data, expected,
              shared.d_bias ? shared.d_bias + task.bias_index(block.distance) : nullptr);
          multiply(shared.d_v.from(key), scores, d_rows, block.keys, count, task.dim, 1, true);
          multiply(shared.d_k.from(key), d_scores, q_rows, block.keys, count, task.dim, scale, true);
          multiply(d_q_lanes, task.k.from(key).t(), d_scores, task.dim, block.keys, task.whole(count), scale,
                   !is_first);
        });
    task.write(d_q_lanes, count, spare_rows, task.queries.in(d_q).at(first));
  }
}

// Adds up `shares`, fp32 [heads, tokens, dim], over the heads of each key/value head.
void sum_over_group(const at::Tensor& shares, const at::Tensor& out) {
  const int64_t tokens = out.size(0);
  const int64_t dim = out.size(2);
  const int64_t group = shares.size(0) / out.size(1);
  float* const data = floats_of(shares);
  const Rows rows = rows_of(out);
  for_each_share(out.size(1) * tokens, group * dim, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t head = item / tokens;
      const int64_t token = item % tokens;
      float* const sum = data + (head * group * tokens + token) * dim;
      for (int64_t member = 1; member < group; ++member) {
        const float* const share = sum + member * tokens * dim;
        for (int64_t i = 0; i < dim; ++i) sum[i] += share[i];
      }
      simd().encode(sum, dim, out.scalar_type(), rows.at(token, head * dim).data);
    }
  });
}

int64_t task_count(const Qkv& inputs, const AttentionSpec& spec) {
  return std::max<int64_t>(0, std::ssize(spec.queries->offsets) - 1) * inputs.q.size(1);
}

}  // namespace

AttentionResult attention_forward(const Qkv& inputs, const AttentionSpec& spec) {
  AttentionResult result{.out = at::empty(inputs.q.sizes(), inputs.q.options()),
                         .saved = {at::empty({2, inputs.q.size(1), inputs.q.size(0)}, at::kFloat)}};
  for_each_task(task_count(inputs, spec),
                [&](int64_t task) { forward_head(HeadTask(inputs, spec, task), inputs.q, result); });
  return result;
}

void attention_backward(const Qkv& gradients, const at::Tensor& d_bias, const at::Tensor& d_out,
                        const Qkv& inputs, const AttentionResult& result, const AttentionSpec& spec) {
  const int64_t heads = inputs.q.size(1);
  const int64_t tokens = inputs.k.size(0);
  const int64_t dim = inputs.q.size(2);
  const at::Tensor d_k = at::empty({heads, tokens, dim}, at::kFloat);
  const at::Tensor d_v = at::empty({heads, tokens, dim}, at::kFloat);
  std::vector<std::vector<float>> d_biases(task_count(inputs, spec));
  for_each_task(std::ssize(d_biases), [&](int64_t index) {
    const HeadTask task(inputs, spec, index);
    if (d_bias.defined()) d_biases[index].resize(task.bias_count() + simd().lanes);
    const int64_t start = (task.queries.head * tokens + task.keys.first) * dim;
    backward_head(task, inputs.q, gradients.q, d_out, result, spec.scale,
                  {{floats_of(d_k) + start, dim},
                   {floats_of(d_v) + start, dim},
                   d_bias.defined() ? d_biases[index].data() : nullptr});
  });
  sum_over_group(d_k, gradients.k);
  sum_over_group(d_v, gradients.v);
  if (!d_bias.defined()) return;
  auto sums = d_bias.accessor<float, 2>();
  for (int64_t index = 0; index < std::ssize(d_biases); ++index) {
    const int64_t last = d_bias.size(1) / 2 + place_of(*spec.keys, index / heads, 0).count - 1;
    for (int64_t i = 0; i < std::ssize(d_biases[index]) - simd().lanes; ++i) {
      sums[index % heads][last - i] += d_biases[index][i];
    }
  }
}

}  // namespace upcast::kernels::cpu
