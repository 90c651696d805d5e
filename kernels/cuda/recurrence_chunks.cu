// The recurrence's work between its GEMMs, on each chunk by itself.
#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/recurrence_args.h"

namespace upcast::kernels::cuda {
namespace {

// One pack per thread.
__global__ void __launch_bounds__(kThreads) chunk_keys(ChunkKeysArgs args) {
  const Chunks& chunks = args.chunks;
  const auto [row, col, count] = locate(chunks.key_heads * chunks.count * 2 * kChunk, chunks.key_width);
  if (count == 0) return;
  const int64_t matrix = row / (2 * kChunk);
  const int64_t token = matrix % chunks.count * kChunk + row % kChunk;
  const Rows rows = row % (2 * kChunk) < kChunk ? args.q : args.k;
  const int64_t there = matrix / chunks.count * args.key_dim + col;
  const int present = token < chunks.tokens ? pack_size(col, args.key_dim) : 0;
  const int64_t here = row * chunks.key_width + col;
  if (!args.backward)
    return store(chunks.qk, here, kPack, present > 0 ? load(rows, token, there, present) : Pack{});
  if (present > 0) store(rows, token, there, present, load(chunks.qk, here, kPack));
}

// The other kernels have a block for each head of each chunk. Its number is that of its matrix in a buffer.
struct Own {
  int64_t first_token;
  int head;
  int64_t of_keys;  // the number of its matrix among those of the key heads
};

__device__ __forceinline__ Own own_chunk(const Chunks& chunks) {
  const auto head = static_cast<int>(blockIdx.x / chunks.count);
  const int64_t chunk = blockIdx.x % chunks.count;
  return {chunk * kChunk, head, head / (chunks.heads / chunks.key_heads) * chunks.count + chunk};
}

// Of one token. One past the end changes nothing.
struct Gate {
  float decay = 1;
  float rate = 0;
};

__device__ __forceinline__ Gate gate_of(const Chunks& chunks, const Gates& gates, const Own& own, int i) {
  const int64_t token = own.first_token + i;
  if (token >= chunks.tokens) return {};
  const int64_t index = token * chunks.heads + own.head;
  return {gates.positions[token] == 0 ? 0.0F : expf(gates.log_decay[index]), gates.rate[index]};
}

// Thread j has column j of every matrix.
__global__ void __launch_bounds__(kChunk) chunk_weights(ChunkWeightsArgs args) {
  __shared__ float decays[kChunk];
  __shared__ float lower[kChunk][kChunk];  // L
  __shared__ float inverse[kChunk][kChunk];
  const Chunks& chunks = args.chunks;
  const Own own = own_chunk(chunks);
  const auto j = static_cast<int>(threadIdx.x);
  const bool delta = chunks.readers > kChunk;
  const float* dots = chunks.dots + own.of_keys * chunks.readers * kChunk + j;
  const int64_t column = int64_t{blockIdx.x} * chunks.readers * kChunk + j;
  const Gate gate = gate_of(chunks, args.gates, own, j);
  decays[j] = gate.decay;
  // The dots come first, since loads cannot be moved past the stores below. They wait where L and the inverse
  // go.
#pragma unroll 16
  for (int i = 0; i < kChunk; ++i) {
    inverse[i][j] = dots[i * kChunk];
    lower[i][j] = delta ? dots[(kChunk + i) * kChunk] : 0.0F;
  }
  __syncthreads();

  float from_start = 1;
  float weight = gate.rate;
  for (int i = 0; i < kChunk; ++i) {
    if (i <= j) {
      from_start *= decays[i];
    } else {
      weight *= decays[i];
    }
    store_one(chunks.mixers, column + i * kChunk, i >= j ? weight * inverse[i][j] : 0.0F);
    lower[i][j] *= weight;
  }
  float* factors = chunks.factors + int64_t{blockIdx.x} * kFactors * kChunk + j;
  factors[kFromStart * kChunk] = from_start;
  factors[kToEnd * kChunk] = weight;
  if (!delta) return;
  __syncthreads();

  // Forward substitution. A warp's columns are zero above its first, and a thread reads back only its own.
  const int top = j / kWarp * kWarp;
  for (int i = 0; i < kChunk; ++i) {
    float value = i == j ? 1.0F : 0.0F;
    for (int m = top; m < i; ++m) value = fmaf(-lower[i][m], inverse[m][j], value);
    inverse[i][j] = value;
    store_one(chunks.mixers, column + (kChunk + i) * kChunk, value);
  }
}

__device__ __forceinline__ float dot(const Pack& a, const Pack& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

__device__ __forceinline__ Pack times(Pack values, float factor) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] *= factor;
  return values;
}

// Writes the gradients that Q and K get from the states. For each token it leaves the gradient of the
// logarithm of its kFromStart in `of_reads`, and that of its kToEnd in `of_writes`. The whole block calls it,
// and a few neighbouring lanes share a token.
__device__ __forceinline__ void through_states(const ChunkGradientArgs& args, const Own& own, float* of_reads,
                                               float* of_writes) {
  const Chunks& chunks = args.chunks;
  const int width = chunks.key_width;
  const int lanes = width / kPack;
  const float* factors = chunks.factors + int64_t{blockIdx.x} * kFactors * kChunk;
  // Whole warps take each turn, since a chunk has a multiple of their size.
  for (auto pack = static_cast<int>(threadIdx.x); pack < kChunk * lanes; pack += kThreads) {
    const int i = pack / lanes;
    const auto at = [&](int64_t matrix, int rows, int row) {
      return (matrix * rows + row) * width + pack % lanes * kPack;
    };
    const float from_start = factors[kFromStart * kChunk + i];
    const float to_end = factors[kToEnd * kChunk + i];
    const Pack k = load(chunks.qk, at(own.of_keys, 2 * kChunk, kChunk + i), kPack);
    const Pack d_writer = load(args.d_writers, at(blockIdx.x, kChunk, i), kPack);
    const Pack d_q = times(load(args.d_readers, at(blockIdx.x, chunks.readers, i), kPack), from_start);
    Pack d_k{};
    if (chunks.readers > kChunk)
      d_k = times(load(args.d_readers, at(blockIdx.x, chunks.readers, kChunk + i), kPack), from_start);

    const float of_read = dot(d_q, load(chunks.qk, at(own.of_keys, 2 * kChunk, i), kPack)) + dot(d_k, k);
    const float read_sum = reduce_lanes(of_read, Add{}, lanes);
    const float write_sum = reduce_lanes(dot(d_writer, k), Add{}, lanes);
    if (pack % lanes == 0) {
      of_reads[i] = read_sum;
      of_writes[i] = write_sum;
    }
#pragma unroll
    for (int n = 0; n < kPack; ++n) d_k[n] = fmaf(to_end, d_writer[n], d_k[n]);
    store(args.d_qk, at(blockIdx.x, 2 * kChunk, i), kPack, d_q);
    store(args.d_qk, at(blockIdx.x, 2 * kChunk, kChunk + i), kPack, d_k);
  }
}

// A token's decay acts on every read from it on, on every write before it, on each pair of an earlier token
// and one from it on, and on the state that passes through. Its gradient is the sum of just those terms: a
// difference of running sums would be shorter, but mostly rounding in bf16.
__global__ void __launch_bounds__(kThreads) chunk_gradients(ChunkGradientArgs args) {
  __shared__ float decays[kChunk];
  __shared__ float of_reads[kChunk];
  __shared__ float of_writes[kChunk];
  __shared__ float of_pairs[kChunk][kChunk + 1];  // padded, for reading by rows and by columns
  const Chunks& chunks = args.chunks;
  const Own own = own_chunk(chunks);
  const auto j = static_cast<int>(threadIdx.x);
  const int col = j % kChunk;
  const Gate gate = gate_of(chunks, args.gates, own, col);
  if (j < kChunk) decays[j] = gate.decay;
  through_states(args, own, of_reads, of_writes);

  const int size = chunks.value_width * chunks.key_width;
  float passing = 0;
  for (int first = j * kPack; first < size; first += kThreads * kPack) {
    const int64_t index = int64_t{blockIdx.x} * size + first;
    passing += dot(load(args.states, index, kPack), load(args.d_states, index, kPack));
  }
  passing = reduce_block(passing, Add{}, 0.0F);  // its barriers also publish the three vectors

  // `of_pairs` first holds G, and then each pair's share of its rate's gradient.
  float decay = 1;
  for (int i = 0; j < kChunk && i < kChunk; ++i) {
    if (i > j) decay *= decays[i];
    of_pairs[i][j] = decay;
  }
  __syncthreads();
  const float* dots = chunks.dots + own.of_keys * chunks.readers * kChunk + col;
  const int64_t column = int64_t{blockIdx.x} * chunks.readers * kChunk + col;
  for (int i = j / kChunk; i < kChunk; i += kThreads / kChunk) {
    float share = 0;
    for (int row = i; row < chunks.readers; row += kChunk) {
      const bool counts = row == i ? i >= col : i > col;
      const float d_mixer = counts ? args.d_mixers[column + row * kChunk] * of_pairs[i][col] : 0.0F;
      share = fmaf(d_mixer, dots[row * kChunk], share);
      store_one(args.d_dots, column + row * kChunk, d_mixer * gate.rate);
    }
    of_pairs[i][col] = share;
  }
  __syncthreads();

  // Thread j goes down column j, and then back up, summing.
  float d_rate = 0;
  if (j < kChunk) {
    for (int i = 0; i < kChunk; ++i) d_rate += of_pairs[i][j];
    const float of_write = of_writes[j] * decay;
    d_rate += of_write;
    float later = of_write * gate.rate;
    for (int i = kChunk - 1; i > j; --i) of_pairs[i][j] = later += of_pairs[i][j] * gate.rate;
  }
  __syncthreads();

  const int64_t token = own.first_token + j;
  if (j >= kChunk || token >= chunks.tokens) return;
  float d_log_decay =
      passing * chunks.factors[(int64_t{blockIdx.x} * kFactors + kFromStart + 1) * kChunk - 1];
  for (int other = 0; other < kChunk; ++other)
    d_log_decay += other < j ? of_pairs[j][other] : of_reads[other];
  args.d_log_decay[token * chunks.heads + own.head] = d_log_decay;
  args.d_rate[token * chunks.heads + own.head] = d_rate;
}

}  // namespace

void launch(const ChunkKeysArgs& args) {
  const Chunks& chunks = args.chunks;
  enqueue("chunk_keys", chunk_keys,
          blocks_for(chunks.key_heads * chunks.count * 2 * kChunk, chunks.key_width), kThreads, args);
}

void launch(const ChunkWeightsArgs& args) {
  enqueue("chunk_weights", chunk_weights, args.chunks.heads * args.chunks.count, kChunk, args);
}

void launch(const ChunkGradientArgs& args) {
  enqueue("chunk_gradients", chunk_gradients, args.chunks.heads * args.chunks.count, kThreads, args);
}

}  // namespace upcast::kernels::cuda
