// What attention's forward and backward share: one head of one example, packed for the GEMM micro-kernel.
#pragma once

#include "kernels/cpu/work.h"

namespace upcast::kernels::cpu {

inline constexpr int64_t kKeyBlock = 96;

// One matrix in two packings: for GEMMs whose k runs along each row (`across`), and for those whose k runs
// down each column (`down`). They differ only for bf16 pairs.
struct Forms {
  View across;
  View down;
};

// Holds the head's keys, values and bias in its thread's scratch, so a thread has one at a time.
class AttentionHead {
 public:
  // `task` is example * heads + head.
  AttentionHead(const Qkv& inputs, const AttentionSpec& spec, int64_t task);

  // Fresh buffers for one panel of queries: [dim or kKeyBlock, panel], and [panel, dim].
  View new_lanes();
  View new_rows();

  // The power of two that scales an example of `tensor` while it is rounded to fp16.
  float fp16_scale(const at::Tensor& tensor, const Place& place) const;

  // Packs `count` rows of one head. With fp16 operands and a `scale`, they are scaled, rounded
  // and scaled back.
  Forms read(const Rows& from, int64_t count, std::optional<float> scale, View buffer) const;
  void to_lanes(const Forms& rows, int64_t count, View lanes) const;
  // Writes fp32 `lanes` as `count` rows, by way of `buffer` from new_rows().
  void write(View lanes, int64_t count, View buffer, const Rows& to) const;
  void prefetch_rows(const Rows& rows, int64_t count) const;

  // fp32 [keys, panel] as an operand. `buffer` is from new_lanes().
  Forms score_forms(View scores, int64_t key_count, View buffer) const;

  // GEMM: out [m, n] = alpha a [m, depth] b [depth, n], or += with `accumulate`. The rows of b are padded
  // to whole vectors.
  void multiply(View out, View a, View b, int64_t m, int64_t depth, int64_t n, float alpha,
                bool accumulate) const;

  // For each block of keys that the `count` queries from `first` can see, computes scale * q . k into
  // block.scores and calls body(block, its first key, whether it is the first block).
  void for_each_block(int64_t first, int64_t count, View q_lanes, ScoreBlock block,
                      c10::function_ref<void(const ScoreBlock&, int64_t, bool)> body) const;

  int64_t words(int64_t depth) const { return pairs ? divide_up(depth, 2) : depth; }
  int64_t whole_vectors(int64_t count) const { return round_up(count, simd_.lanes); }

  // The packed bias is indexed by query - key, the reverse of AttentionSpec's. One vector of
  // padding follows it.
  int64_t bias_index(int64_t distance) const { return distance + keys.count - 1; }
  int64_t bias_count() const { return queries.count + keys.count - 1; }

  const Place queries;
  const Place keys;
  const int64_t dim;
  const int64_t panel;
  const bool pairs;  // products take bf16, and so round the probabilities and their gradient, as a GPU does
  Forms k;
  Forms v;

 private:
  float* take(int64_t count);
  Forms pair_forms(View buffer, int64_t count) const;

  const Simd& simd_;
  const AttentionSpec& spec_;
  int64_t padded_dim_;
  int64_t buffer_size_;
  float* next_ = nullptr;
  float* end_ = nullptr;
  float* bias_ = nullptr;
};

}  // namespace upcast::kernels::cpu
