// Carries the recurrence's state, or its gradient, from chunk to chunk. A head's values do not mix, so a warp
// takes 16 of them, and keeps their part of the state in its registers, in fp32. Every matrix here is the
// transpose of its namesake in kernels/recurrence.h: it has a row for each of those values.
#include "kernels/cuda/recurrence_cores.cuh"

namespace upcast::kernels::cuda {
namespace {

constexpr int kScanWarps = 4;
constexpr int kTokenFragments = kChunk / 8;

__host__ __device__ int blocks_per_head(const Chunks& chunks) {
  return static_cast<int>(divide_up(chunks.value_width, kScanWarps * kValueMultiple));
}

// Nothing passes from one example to the next, so the tokens are cut into stretches that are scanned at the
// same time. Some stretches are empty.
__host__ __device__ int stretches(const Chunks& chunks) {
  constexpr int64_t kFewestChunks = 4;
  constexpr int64_t kMost = 32;
  const int64_t wanted = divide_up(chunks.count, kFewestChunks);
  return static_cast<int>(wanted < kMost ? wanted : kMost);
}

// The chunk in which a stretch's first example starts. What leaves that chunk, in either direction, does not
// depend on what enters it. So one neighbour computes the chunk, and the other only warms up on it, from
// zero.
__device__ __forceinline__ int seam(const ScanArgs& args, int stretch) {
  const int64_t token = args.chunks.tokens * stretch / stretches(args.chunks);
  return static_cast<int>((token - args.positions[token]) / kChunk);
}

// A warp's share of one chunk.
template <typename Cores>
struct Share {
  using ByToken = FragmentC[kTokenFragments];

  const ScanArgs& args;
  int head;
  int first_value;
  int64_t chunk;
  bool warms_up;  // and so writes nothing

  __device__ __forceinline__ int64_t of_head() const { return head * args.chunks.count + chunk; }
  __device__ __forceinline__ int64_t of_keys() const {
    return head / (args.chunks.heads / args.chunks.key_heads) * args.chunks.count + chunk;
  }
  __device__ __forceinline__ void fetch() const { Cores::fetch(args.chunks, chunk, of_keys(), of_head()); }
  __device__ __forceinline__ auto qk() const { return Cores::qk(args.chunks, chunk, of_keys()); }
  __device__ __forceinline__ auto mixers() const { return Cores::mixers(args.chunks, chunk, of_head()); }
  __device__ __forceinline__ bool has_delta() const { return args.chunks.readers > kChunk; }
  __device__ __forceinline__ const float* factors(Factor which) const {
    return args.chunks.factors + (of_head() * kFactors + which) * kChunk;
  }

  // Calls visit(n, i, index) for each element that `rows` has.
  template <typename Visit>
  __device__ __forceinline__ void for_present(const Rows& rows, Visit visit) const {
    const int64_t first_token = chunk * kChunk + fragment_col(0);
    const int64_t tokens_left = args.chunks.tokens - first_token;
    const int values_left = args.value_dim - first_value - fragment_row(0);
    const int64_t first = first_token * rows.stride + head * args.value_dim + first_value + fragment_row(0);
    for_elements<kTokenFragments>([&](int n, int i) {
      const int token = 8 * n + i % 2;
      if (token < tokens_left && i / 2 * 8 < values_left)
        visit(n, i, first + token * rows.stride + i / 2 * 8);
    });
  }

  __device__ __forceinline__ void read(ByToken& zeros) const {
    for_present(args.in,
                [&](int n, int i, int64_t index) { zeros[n][i] = Cores::load_value(args.in.values, index); });
  }

  __device__ __forceinline__ void write(const ByToken& values) const {
    if (warms_up) return;
    for_present(args.out, [&](int n, int i, int64_t index) {
      Cores::store_value(args.out.values, index, values[n][i]);
    });
  }

  // Into this chunk's matrix of a buffer, which has `cols` columns, from column `first_col` on.
  template <int kCount>
  __device__ __forceinline__ void keep(const FragmentC (&values)[kCount], Array buffer, int cols,
                                       int first_col = 0) const {
    if (warms_up) return;
    const int64_t row = of_head() * args.chunks.value_width + first_value + fragment_row(0);
    const int64_t first = row * cols + first_col + fragment_col(0);
    for_elements<kCount>([&](int n, int i) {
      if (i % 2 == 0) Cores::store_pair(buffer, first + i * 4 * cols + 8 * n, values[n][i], values[n][i + 1]);
    });
  }

  __device__ __forceinline__ void scale(ByToken& values, Factor which) const {
    const float* of_lane = factors(which) + fragment_col(0);
    for_elements<kTokenFragments>([&](int n, int i) { values[n][i] *= of_lane[8 * n + i % 2]; });
  }

  template <int kCount>
  __device__ __forceinline__ void decay(FragmentC (&state)[kCount]) const {
    const float whole = factors(kFromStart)[kChunk - 1];
    for_elements<kCount>([&](int n, int i) { state[n][i] *= whole; });
  }
};

template <typename Cores>
__device__ __forceinline__ void step_forward(const Share<Cores>& share,
                                             FragmentC (&state)[Cores::kWidth / 8]) {
  const ScanArgs& args = share.args;
  FragmentC written[kTokenFragments]{};
  if (share.has_delta()) {
    FragmentC residuals[kTokenFragments]{};
    share.read(residuals);
    Cores::template add_product<Take::transposed>(written, state, share.qk().lower_half());
    share.scale(written, kFromStart);
    for_elements<kTokenFragments>([&](int n, int i) {
      residuals[n][i] -= written[n][i];
      written[n][i] = 0;
    });
    Cores::template add_product<Take::transposed>(written, residuals, share.mixers().lower_half());
  } else {
    share.read(written);
  }

  if (args.out.values.data == nullptr) {
    share.keep(state, args.states, Cores::kWidth);
    share.keep(written, args.written, kChunk);
  } else {
    FragmentC out[kTokenFragments]{};
    Cores::template add_product<Take::transposed>(out, state, share.qk());
    share.scale(out, kFromStart);
    Cores::template add_product<Take::transposed>(out, written, share.mixers());
    share.write(out);
  }
  share.decay(state);
  share.scale(written, kToEnd);
  Cores::template add_product<Take::as_stored>(state, written, share.qk().lower_half());
}

template <typename Cores>
__device__ __forceinline__ void step_backward(const Share<Cores>& share,
                                              FragmentC (&d_state)[Cores::kWidth / 8]) {
  const ScanArgs& args = share.args;
  FragmentC d_reads[kTokenFragments]{};
  FragmentC d_written[kTokenFragments]{};
  // Adds what the reads through some rows of Q and K give to the gradient of the state before the chunk.
  const auto pass_back = [&](int first_reader, auto readers) {
    share.keep(d_reads, args.written, args.chunks.readers, first_reader);
    share.scale(d_reads, kFromStart);
    Cores::template add_product<Take::as_stored>(d_state, d_reads, readers);
  };

  share.read(d_reads);
  share.keep(d_state, args.states, Cores::kWidth);
  Cores::template add_product<Take::transposed>(d_written, d_state, share.qk().lower_half());
  share.scale(d_written, kToEnd);
  Cores::template add_product<Take::as_stored>(d_written, d_reads, share.mixers());
  share.decay(d_state);
  pass_back(0, share.qk());
  if (!share.has_delta()) return share.write(d_written);

  for_elements<kTokenFragments>([&](int n, int i) { d_reads[n][i] = 0; });
  Cores::template add_product<Take::as_stored>(d_reads, d_written, share.mixers().lower_half());
  share.write(d_reads);
  for_elements<kTokenFragments>([&](int n, int i) { d_reads[n][i] = -d_reads[n][i]; });
  pass_back(kChunk, share.qk().lower_half());
}

template <typename Cores, bool kBackward>
__global__ void __launch_bounds__(kScanWarps* kWarp, 1) scan(const __grid_constant__ ScanArgs args) {
  const Chunks& chunks = args.chunks;
  const auto stretch = static_cast<int>(blockIdx.x % stretches(chunks));
  const auto block = static_cast<int>(blockIdx.x / stretches(chunks));
  const int head = block / blocks_per_head(chunks);
  const int first_value =
      (block % blocks_per_head(chunks) * kScanWarps + static_cast<int>(threadIdx.x / kWarp)) * kValueMultiple;
  const bool is_last = stretch + 1 == stretches(chunks);
  const int first = seam(args, stretch);
  const int last = is_last ? static_cast<int>(chunks.count - 1) : seam(args, stretch + 1);
  const bool warms_up = kBackward ? !is_last : stretch > 0;
  if (warms_up && first == last) return;
  const auto share = [&](int step) {
    return Share<Cores>{args, head, first_value, kBackward ? last - step : first + step,
                        warms_up && step == 0};
  };

  FragmentC state[Cores::kWidth / 8]{};
  share(0).fetch();
#pragma unroll 1
  for (int step = 0; step <= last - first; ++step) {
    Cores::await();
    if (step < last - first) share(step + 1).fetch();
    if (first_value >= chunks.value_width) continue;  // the whole warp, which still helps to fetch
    if constexpr (kBackward) {
      step_backward(share(step), state);
    } else {
      step_forward(share(step), state);
    }
  }
}

template <typename Cores>
void start(const ScanArgs& args) {
  enqueue("recurrence_scan", args.backward ? scan<Cores, true> : scan<Cores, false>,
          int64_t{args.chunks.heads} * blocks_per_head(args.chunks) * stretches(args.chunks),
          kScanWarps * kWarp, args, Cores::kSharedBytes);
}

template <int kWidth>
void start_with_width(const ScanArgs& args) {
  args.tensor_cores ? start<ScanOnTensorCores<kWidth>>(args) : start<ScanOnPlainCores<kWidth>>(args);
}

}  // namespace

void launch(const ScanArgs& args) {
  if (args.chunks.count == 0) return;
  args.chunks.key_width == kNarrowKey ? start_with_width<kNarrowKey>(args) : start_with_width<kWideKey>(args);
}

}  // namespace upcast::kernels::cuda
