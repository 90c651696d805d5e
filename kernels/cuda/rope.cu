// Rotary embedding with its per-head RMSNorm. A few neighbouring lanes share a head, and each reads and
// writes only its own channels, so the result may overwrite the input.
#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/rope_args.h"

namespace upcast::kernels::cuda {
namespace {

// A pack of channels and, if they turn, the pack of their partners.
struct Piece {
  int channel;
  int count;
  bool turns;
};

struct Halves {
  Pack low;
  Pack high;  // zeros unless the piece turns
};

__host__ __device__ int piece_count(const RopeHeads& args) {
  return static_cast<int>(divide_up(args.pairs, kPack) + divide_up(args.head_dim - 2 * args.pairs, kPack));
}

__host__ __device__ int lanes_per_head(const RopeHeads& args) {
  const int pieces = piece_count(args);
  int lanes = 1;
  while (lanes < pieces && lanes < kWarp) lanes *= 2;
  return lanes;
}

__host__ __device__ int64_t blocks_of(const RopeHeads& args) {
  return divide_up(args.tokens * args.heads * lanes_per_head(args), kThreads);
}

// One lane's share of one head.
class Head {
 public:
  __device__ Head(const RopeHeads& args, int64_t thread) : args_(args), lanes_(lanes_per_head(args)) {
    const int64_t head = thread / lanes_;
    token_ = head / args.heads;
    offset_ = (head - token_ * args.heads) * args.head_dim;
  }

  // Lanes past the last token visit nothing, but stay for the shuffles.
  template <typename Visit>
  __device__ __forceinline__ void for_pieces(Visit visit) const {
    const auto turning = static_cast<int>(divide_up(args_.pairs, kPack));
    const int pieces = token_ < args_.tokens ? piece_count(args_) : 0;
    for (auto piece = static_cast<int>(threadIdx.x % lanes_); piece < pieces; piece += lanes_) {
      const bool turns = piece < turning;
      const int channel = turns ? piece * kPack : 2 * args_.pairs + (piece - turning) * kPack;
      visit(Piece{channel, pack_size(channel, turns ? args_.pairs : args_.head_dim), turns});
    }
  }

  __device__ float mean(float sum) const {
    return reduce_lanes(sum, Add{}, lanes_) / static_cast<float>(args_.head_dim);
  }

  __device__ __forceinline__ Halves of(Rows rows, Piece piece) const {
    return halves(rows.values, token_ * rows.stride + offset_, piece);
  }

  __device__ __forceinline__ void set_out(Piece piece, const Halves& values) const {
    store(args_.out, token_, offset_ + piece.channel, piece.count, values.low);
    if (piece.turns)
      store(args_.out, token_, offset_ + piece.channel + args_.pairs, piece.count, values.high);
  }

  __device__ __forceinline__ void apply_gain(Piece piece, Halves& values, float factor) const {
    const Halves gain = halves(args_.gain, 0, piece);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      values.low[i] = values.low[i] * factor * gain.low[i];
      values.high[i] = values.high[i] * factor * gain.high[i];
    }
  }

  // `sign` is 1, or -1 to turn back.
  __device__ __forceinline__ void turn(Piece piece, Halves& values, float sign) const {
    if (!piece.turns) return;
    const Pack cos = load(args_.cos, token_ * args_.pairs + piece.channel, piece.count);
    const Pack sin = load(args_.sin, token_ * args_.pairs + piece.channel, piece.count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float low = values.low[i];
      values.low[i] = low * cos[i] - values.high[i] * (sign * sin[i]);
      values.high[i] = values.high[i] * cos[i] + low * (sign * sin[i]);
    }
  }

 private:
  template <typename From>
  __device__ __forceinline__ Halves halves(From from, int64_t start, Piece piece) const {
    const int64_t index = start + piece.channel;
    return {load(from, index, piece.count),
            piece.turns ? load(from, index + args_.pairs, piece.count) : Pack{}};
  }

  const RopeHeads& args_;
  int lanes_;
  int64_t token_;
  int64_t offset_;  // of the head within its token
};

__device__ __forceinline__ float dot(const Halves& a, const Halves& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum += a.low[i] * b.low[i] + a.high[i] * b.high[i];
  return sum;
}

__device__ __forceinline__ void turn_forward(const RopeHeads& args, const Head& head) {
  float inverse = 1;
  if (args.gain.values.data != nullptr) {
    float squares = 0;
    head.for_pieces([&](Piece piece) {
      const Halves x = head.of(args.in, piece);
      squares += dot(x, x);
    });
    inverse = 1.0F / sqrtf(head.mean(squares) + args.eps);
  }
  head.for_pieces([&](Piece piece) {
    Halves x = head.of(args.in, piece);
    if (args.gain.values.data != nullptr) head.apply_gain(piece, x, inverse);
    head.turn(piece, x, 1.0F);
    head.set_out(piece, x);
  });
}

// With g the gradient turned back, times the gain, and n = x * inverse: inverse * (g - n * mean(g * n)).
__device__ __forceinline__ void turn_backward(const RopeHeads& args, const Head& head) {
  const auto turned_back = [&](Piece piece) {
    Halves g = head.of(args.in, piece);
    head.turn(piece, g, -1.0F);
    if (args.gain.values.data != nullptr) head.apply_gain(piece, g, 1.0F);
    return g;
  };
  if (args.gain.values.data == nullptr) {
    head.for_pieces([&](Piece piece) { head.set_out(piece, turned_back(piece)); });
    return;
  }

  float squares = 0;
  float along = 0;
  head.for_pieces([&](Piece piece) {
    const Halves x = head.of(args.x, piece);
    squares += dot(x, x);
    along += dot(turned_back(piece), x);
  });
  const float inverse = 1.0F / sqrtf(head.mean(squares) + args.eps);
  along = head.mean(along) * inverse;
  head.for_pieces([&](Piece piece) {
    Halves g = turned_back(piece);
    const Halves x = head.of(args.x, piece);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      g.low[i] = inverse * (g.low[i] - x.low[i] * inverse * along);
      g.high[i] = inverse * (g.high[i] - x.high[i] * inverse * along);
    }
    head.set_out(piece, g);
  });
}

// Each set of heads has its own blocks, in order.
template <bool kBackward>
__global__ void __launch_bounds__(kThreads) rope(const __grid_constant__ RopeArgs args) {
  int64_t block = blockIdx.x;
  int set = 0;
  for (; block >= blocks_of(args.sets[set]); ++set) block -= blocks_of(args.sets[set]);
  const Head head(args.sets[set], block * kThreads + threadIdx.x);
  if constexpr (kBackward) {
    turn_backward(args.sets[set], head);
  } else {
    turn_forward(args.sets[set], head);
  }
}

}  // namespace

void launch(const RopeArgs& args) {
  int64_t blocks = 0;
  for (int set = 0; set < args.count; ++set) blocks += blocks_of(args.sets[set]);
  enqueue("rope", args.backward ? rope<true> : rope<false>, blocks, kThreads, args);
}

}  // namespace upcast::kernels::cuda
