// What the recurrence's forward and backward share: one head of one example, a chunk at a time, in fp32. The
// names are those of kernels/recurrence.h.
#pragma once

#include "kernels/cpu/work.h"

namespace upcast::kernels::cpu {

// The work within a chunk grows with its length, and that on the state does not.
inline constexpr int64_t kChunk = 32;

// Its matrices lie in its thread's scratch, so a thread has one at a time. A short chunk is padded with
// tokens that change nothing.
class RecurrenceHead {
 public:
  // `task` is example * heads + head. With `keeps_states` there is a state for each chunk, and otherwise one.
  RecurrenceHead(const RecurrenceTensors& inputs, const RecurrenceSpec& spec, int64_t task,
                 bool keeps_states);

  // A zeroed matrix of at most 2 * kChunk rows and columns, or as many as a head has.
  View new_matrix(int64_t rows, int64_t cols);
  View state(int64_t chunk) const { return states_.from(keeps_states_ ? chunk * key_dim : 0); }
  int64_t chunks() const { return divide_up(place.count, kChunk); }
  int64_t tokens_in(int64_t chunk) const { return std::min(kChunk, place.count - chunk * kChunk); }

  // Sets all the members below for a chunk whose state is ready.
  void start(int64_t chunk);
  // Makes the state of the next chunk.
  void advance(int64_t chunk) const;

  void read(const Rows& from, int64_t chunk, int64_t width, View to) const;
  void write(View from, int64_t chunk, int64_t width, const Rows& to) const;
  // Where this head's value for a token of the chunk lies in a tensor [tokens, heads].
  int64_t index_of(int64_t chunk, int64_t token) const {
    return (place.first + chunk * kChunk + token) * heads_ + place.head;
  }

  const Place place;
  const int64_t key_dim;
  const int64_t value_dim;
  const bool delta;
  const int64_t readers;  // the rows of `qk` that read the state: Q's, and with `delta` K's

  View qk;       // [2 * kChunk, key_dim]: Q above K
  View dots;     // [readers, kChunk]: those times K^T
  View decays;   // [kChunk, kChunk]: G, on and below the diagonal
  View inverse;  // [kChunk, kChunk]: (I + L)^-1
  View written;  // [kChunk, value_dim]: R
  View writers;  // [kChunk, key_dim]: G[last, j] rate[j] K
  std::array<float, kChunk> rates{};
  std::array<float, kChunk> from_start{};  // e

 private:
  void weigh(int64_t chunk);
  void solve();

  const RecurrenceTensors& inputs_;
  int64_t heads_;
  Place keys_;
  bool keeps_states_;
  float* next_ = nullptr;
  float* end_ = nullptr;
  View states_;
  View transposed_keys_;
  View residuals_;  // V - e * K S
};

// to[i] = factors[i] * from[i], for each of a chunk's rows.
void scale_rows(View to, View from, const float* factors, int64_t width);

// M for Q's `dots`, or with `below_diagonal` L for K's. The same weights take their gradients to the dots'.
void weigh_pairs(View to, View dots, const RecurrenceHead& head, bool below_diagonal);

}  // namespace upcast::kernels::cpu
