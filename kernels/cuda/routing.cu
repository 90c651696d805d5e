// Choosing experts, sorting tokens by expert, and mixing the experts' results.
#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/routing_args.h"

namespace upcast::kernels::cuda {
namespace {

struct Larger {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// Distinct for each expert, above 0, and ordered like the scores: a NaN highest, and
// ties to the earlier expert.
__device__ __forceinline__ uint64_t rank_of(float score, int expert) {
  const auto bits = same_bits<uint32_t>(score);
  const uint32_t ordered = score != score ? 0xFFFFFFFFU : bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(expert);
}

__device__ __forceinline__ float merit_of(const ChooseArgs& args, const float* scores, int expert) {
  return scores[expert] + (args.bias.data != nullptr ? load_one(args.bias, expert) : 0.0F);
}

// What an expert's weight is multiplied by.
__device__ __forceinline__ float scale_of(const Slots& slots, int expert) {
  return slots.scale * (slots.scales.data != nullptr ? load_one(slots.scales, expert) : 1.0F);
}

// A bit for each group that the token may choose from. The whole warp calls it, and lane g scores group g.
__device__ __forceinline__ unsigned best_groups(const ChooseArgs& args, const float* scores, int lane) {
  __syncwarp();  // it reads other lanes' scores
  const int size = args.slots.experts / args.groups;
  float best = -INFINITY;
  float second = -INFINITY;
  for (int e = lane * size; lane < args.groups && e < (lane + 1) * size; ++e) {
    const float merit = merit_of(args, scores, e);
    second = fmaxf(second, fminf(best, merit));
    best = Max{}(best, merit);
  }
  unsigned kept = 0;
  for (int round = 0; round < args.kept_groups; ++round) {
    const bool is_open = lane < args.groups && (kept >> lane & 1U) == 0;
    const uint64_t winner = reduce_lanes(is_open ? rank_of(best + second, lane) : uint64_t{0}, Larger{});
    kept |= 1U << ~static_cast<uint32_t>(winner);
  }
  return kept;
}

// One warp per token. Lane l has the experts l, l + 32, ...
__global__ void __launch_bounds__(kThreads) choose(ChooseArgs args) {
  const Slots& slots = args.slots;
  const int64_t token = global_thread() / kWarp;
  const auto lane = static_cast<int>(threadIdx.x % kWarp);
  if (token >= slots.tokens) return;  // whole warps
  const float* logits = args.logits + token * slots.experts;
  float* scores = slots.scores + token * slots.experts;

  float largest = -INFINITY;
  float total = 0;
  if (!slots.sigmoid) {
    for (int e = lane; e < slots.experts; e += kWarp) largest = Max{}(largest, logits[e]);
    largest = reduce_lanes(largest, Max{});
    for (int e = lane; e < slots.experts; e += kWarp) total += expf(logits[e] - largest);
    total = reduce_lanes(total, Add{});
  }
  for (int e = lane; e < slots.experts; e += kWarp) {
    scores[e] = slots.sigmoid ? 1.0F / (1.0F + expf(-logits[e])) : expf(logits[e] - largest) / total;
  }

  const bool by_groups = args.kept_groups < args.groups;
  const unsigned kept = by_groups ? best_groups(args, scores, lane) : kAllLanes;
  const int group_size = slots.experts / args.groups;

  // Each round takes the best of those that rank below the last choice.
  uint64_t last = 0;
  float chosen_total = 0;
  for (int slot = 0; slot < slots.chosen; ++slot) {
    uint64_t best = 0;
    for (int e = lane; e < slots.experts; e += kWarp) {
      if (by_groups && (kept >> e / group_size & 1U) == 0) continue;
      const uint64_t rank = rank_of(merit_of(args, scores, e), e);
      if (slot == 0 || rank < last) best = Larger{}(best, rank);
    }
    last = reduce_lanes(best, Larger{});
    const auto expert = static_cast<int>(~static_cast<uint32_t>(last));
    const float score = reduce_lanes(expert % kWarp == lane ? scores[expert] : 0.0F, Add{});
    chosen_total += score;
    if (lane != 0) continue;
    slots.choices[token * slots.chosen + slot] = expert;
    slots.weights[token * slots.chosen + slot] = score;
  }
  if (lane != 0) return;
  const float divisor = slots.renormalise ? chosen_total + kLeastRoutingSum : 1.0F;
  for (int64_t slot = token * slots.chosen; slot < (token + 1) * slots.chosen; ++slot)
    slots.weights[slot] = slots.weights[slot] / divisor * scale_of(slots, slots.choices[slot]);
}

// A counting sort with one block per expert. Each warp has a run of the slots, and its lanes take
// neighbouring ones, so their order is kept.
__global__ void __launch_bounds__(kThreads) sort_slots(SortSlotsArgs args) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ int of_warp[kWarps];
  const Slots& slots = args.slots;
  const auto expert = static_cast<int>(blockIdx.x);
  const auto lane = static_cast<int>(threadIdx.x % kWarp);
  const auto warp = static_cast<int>(threadIdx.x / kWarp);
  const int64_t all = slots.tokens * slots.chosen;
  const int64_t run = divide_up(all, kThreads) * kWarp;
  const int64_t begin = warp * run;
  const int64_t end = begin + run < all ? begin + run : all;

  int before = 0;
  int own = 0;
  for (int64_t slot = begin + lane; slot < end; slot += kWarp) {
    before += slots.choices[slot] < expert ? 1 : 0;
    own += slots.choices[slot] == expert ? 1 : 0;
  }
  own = reduce_lanes(own, Add{});
  if (lane == 0) of_warp[warp] = own;
  const int start = reduce_block(before, Add{}, 0);  // its barriers also publish `of_warp`
  int place = start;
  for (int earlier = 0; earlier < warp; ++earlier) place += of_warp[earlier];
  for (int64_t first = begin; first < end && own > 0; first += kWarp) {
    const bool is_own = first + lane < end && slots.choices[first + lane] == expert;
    const unsigned owners = __ballot_sync(kAllLanes, is_own);
    if (is_own) slots.places[first + lane] = place + __popc(owners & ((1U << lane) - 1));
    place += __popc(owners);
    own -= __popc(owners);
  }
  if (threadIdx.x != kThreads - 1) return;
  args.ends[expert] = place;
  if (args.load != nullptr) args.load[expert] += static_cast<float>(place - start);
}

__global__ void __launch_bounds__(kThreads) dispatch(DispatchArgs args) {
  const auto [token, col, count] = locate(args.slots.tokens, args.width);
  if (count == 0) return;
  const Pack values = load(args.x, token, col, count);
  for (int slot = 0; slot < args.slots.chosen; ++slot) {
    store(args.out, args.slots.places[token * args.slots.chosen + slot], col, count, values);
  }
}

__global__ void __launch_bounds__(kThreads) combine(CombineArgs args) {
  const Slots& slots = args.slots;
  const auto [token, col, count] = locate(slots.tokens, args.width);
  if (count == 0) return;
  Pack sum = args.addend.values.data != nullptr ? load(args.addend, token, col, count) : Pack{};
  for (int64_t slot = token * slots.chosen; slot < (token + 1) * slots.chosen; ++slot) {
    const Pack values = load(args.rows, slots.places[slot], col, count);
    const float weight = args.weighted ? slots.weights[slot] : 1.0F;
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum[i] += values[i] * weight;
  }
  store(args.out, token, col, count, sum);
}

// One block per token.
__global__ void __launch_bounds__(kRowThreads) combine_backward(CombineBackwardArgs args) {
  const Slots& slots = args.slots;
  const int64_t token = blockIdx.x;
  const int64_t first = token * slots.chosen;
  const int64_t end = first + slots.chosen;
  const float* scores = slots.scores + token * slots.experts;

  float along = 0;  // the weights' gradient, along the weights
  float chosen_total = 0;
  for (int64_t slot = first; slot < end; ++slot) {
    const float weight = slots.weights[slot];
    float dot = 0;
    for_row_packs(args.width, [&](int64_t col, int count) {
      Pack d = load(args.d_out, token, col, count);
      const Pack values = load(args.rows, slots.places[slot], col, count);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        dot += d[i] * values[i];
        d[i] *= weight;
      }
      store(args.d_rows, slots.places[slot], col, count, d);
    });
    dot = reduce_block(dot, Add{}, 0.0F);
    if (threadIdx.x == 0) args.d_weights[slot] = dot;
    along += dot * weight;
    chosen_total += scores[slots.choices[slot]];
  }
  __syncthreads();

  for (auto expert = static_cast<int>(threadIdx.x); expert < slots.experts; expert += blockDim.x) {
    float own = 0;   // the gradient of this expert's score
    float mean = 0;  // that of all the scores, along the scores
    for (int64_t slot = first; slot < end; ++slot) {
      const float d_share = args.d_weights[slot] * scale_of(slots, slots.choices[slot]);
      const float d_score =
          slots.renormalise ? (d_share - along) / (chosen_total + kLeastRoutingSum) : d_share;
      if (slots.choices[slot] == expert) own = d_score;
      mean += d_score * scores[slots.choices[slot]];
    }
    const float score = scores[expert];
    args.d_logits[token * slots.experts + expert] =
        score * (slots.sigmoid ? own * (1.0F - score) : own - mean);
  }
}

}  // namespace

void launch(const ChooseArgs& args) {
  enqueue("choose", choose, divide_up(args.slots.tokens * kWarp, kThreads), kThreads, args);
}

void launch(const SortSlotsArgs& args) {
  enqueue("sort_slots", sort_slots, args.slots.experts, kThreads, args);
}

void launch(const DispatchArgs& args) {
  enqueue("dispatch", dispatch, blocks_for(args.slots.tokens, args.width), kThreads, args);
}

void launch(const CombineArgs& args) {
  enqueue("combine", combine, blocks_for(args.slots.tokens, args.width), kThreads, args);
}

void launch(const CombineBackwardArgs& args) {
  enqueue("combine_backward", combine_backward, args.slots.tokens, threads_for_row(args.width), args);
}

}  // namespace upcast::kernels::cuda
