// The gradient of a bias that depends on the distance from query to key. A block owns 16 distances of one
// head, and follows their diagonals through every example, so no two blocks add to the same value.
//
// A warp's 16 queries meet 31 keys at those distances. It computes 16 x 32 scores and needs half of them.
#include "kernels/cuda/attention_tiles.cuh"

namespace upcast::kernels::cuda {
namespace {

constexpr int kBand = 16;
constexpr int kCount = (kWarpRows + kBand) / 8;

// The distances that occur and are not masked.
__host__ __device__ int lowest_distance(const AttentionProblem& problem) {
  return problem.lowest > 1 - problem.queries.longest ? problem.lowest : 1 - problem.queries.longest;
}

__host__ __device__ int highest_distance(const AttentionProblem& problem) {
  return problem.highest < problem.keys.longest - 1 ? problem.highest : problem.keys.longest - 1;
}

__device__ __forceinline__ float undoing(const float* largest, int example, float headroom) {
  return largest == nullptr ? 1 : 1 / (row_scale(largest[example], RowScaling::fp16) * headroom);
}

template <typename Cores>
__global__ void __launch_bounds__(kAttentionThreads, 1) bias_gradient(BiasGradientArgs args) {
  const AttentionProblem& problem = args.problem;
  const auto head = static_cast<int>(blockIdx.x % problem.queries.heads);
  const int distance =
      lowest_distance(problem) + static_cast<int>(blockIdx.x / problem.queries.heads) * kBand;
  uint4* const query_tile = ptx::dynamic_shared_memory();
  uint4* const key_tile = query_tile + block_rows() * Cores::kPieces;

  FragmentC sums[kCount]{};
  for (int index = 0; index < problem.examples; ++index) {
    const Example example = example_at(problem, index);
    // One factor after the other: their product may lie outside fp32's range.
    const float first_factor = undoing(args.largest[0], index, args.headroom);
    const float second_factor = undoing(args.largest[1], index, args.headroom);
    const int end = smaller(example.queries, example.keys - distance);
    for (int first = larger(0, 1 - kBand - distance); first < end; first += block_rows()) {
      const int first_query = first + first_warp_row();
      const auto multiply = [&](FragmentC(&dots)[kCount], const Heads& of_queries, const Heads& of_keys) {
        Cores::fetch(query_tile, block_rows(), head_rows(problem, of_queries, example.first_query, head),
                     first, example.queries);
        Cores::fetch(key_tile, block_rows() + kBand,
                     head_rows(problem, of_keys, example.first_key, head / group_size(problem)),
                     first + distance, example.keys);
        await_tiles();
        const int offset = first_warp_row() * Cores::kPieces;
        if (first_query < end) Cores::add_dots(dots, query_tile + offset, key_tile + offset);
        __syncthreads();
      };
      FragmentC scores[kCount]{};
      FragmentC gradients[kCount]{};
      multiply(scores, problem.q, problem.k);
      multiply(gradients, args.d_out, problem.v);
      if (first_query >= end) continue;

      to_scores<Cores, ScoreRows::queries>(
          scores, problem, example, {head, first_query, first_query + distance}, [](int, int, float) {});
      const SoftmaxRow upper = softmax_row(args.rows, problem, example, head, first_query + fragment_row(0));
      const SoftmaxRow lower = softmax_row(args.rows, problem, example, head, first_query + fragment_row(2));
      for_elements<kCount>([&](int n, int i) {
        const SoftmaxRow row = i < 2 ? upper : lower;
        sums[n][i] += __expf(scores[n][i] - row.log_sum) * (gradients[n][i] - row.mean_gradient) *
                      first_factor * second_factor;
      });
    }
  }

  // The tiles are free, and larger than these [block_rows(), kBand] values.
  auto* const by_distance = reinterpret_cast<float*>(query_tile);
  for_elements<kCount>([&](int n, int i) {
    const int within = 8 * n + fragment_col(i) - fragment_row(i);
    const int row = first_warp_row() + fragment_row(i);
    if (within >= 0 && within < kBand) by_distance[row * kBand + within] = sums[n][i];
  });
  __syncthreads();
  const auto within = static_cast<int>(threadIdx.x);
  if (within >= kBand || distance + within > highest_distance(problem)) return;
  float sum = 0;
  for (int row = 0; row < block_rows(); ++row) sum += by_distance[row * kBand + within];
  args.d_bias[int64_t{head} * (2 * problem.bias_reach + 1) + problem.bias_reach + distance + within] += sum;
}

}  // namespace

void launch(const BiasGradientArgs& args) {
  const AttentionProblem& problem = args.problem;
  if (problem.examples == 0) return;
  with_cores(problem, [&]<typename Cores>(Cores) {
    static_assert(2 * Cores::kPieces * sizeof(uint4) >= kBand * sizeof(float));
    const Geometry block = geometry<Cores>(problem, problem.queries.longest, 2, kBand);
    const int64_t bands = divide_up(highest_distance(problem) - lowest_distance(problem) + 1, kBand);
    enqueue("bias_gradient", bias_gradient<Cores>, bands * problem.queries.heads, block.threads, args,
            block.shared_bytes);
  });
}

}  // namespace upcast::kernels::cuda
