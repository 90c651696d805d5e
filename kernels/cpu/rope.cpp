#include "kernels/cpu/cpu.h"
#include "kernels/cpu/work.h"
#include "kernels/reference/reference.h"

namespace upcast::kernels::cpu {
namespace {

// The heads of every token of a [tokens, heads, head_dim] tensor.
class Heads {
 public:
  explicit Heads(const at::Tensor& tensor)
      : tokens_(rows_of(tensor)), width_(tensor.defined() ? tensor.size(2) : 0) {}

  // In a slice of a fused QKV result, tokens lie too far apart for the hardware prefetcher.
  void prefetch_after(int64_t token, int64_t heads) const {
    constexpr int64_t kTokensAhead = 4;
    const int64_t start = (token + kTokensAhead) * tokens_.stride_bytes();
    for (int64_t i = 0; i < heads * width_ * tokens_.element_bytes(); i += kCacheLine)
      prefetch(tokens_.data, start + i);
  }

  Rows of(int64_t token) const { return {tokens_.at(token).data, width_, tokens_.bf16}; }

 private:
  Rows tokens_;
  int64_t width_;
};

class Rotor {
 public:
  Rotor(const Rotation& rotation, const at::Tensor& x)
      : heads(x.size(1)),
        gain(reference::gain_in_fp32(rotation)),
        norm{.width = x.size(2), .gain = floats_of(gain), .eps = rotation.eps},
        cos_(rows_of(rotation.cos)),
        sin_(rows_of(rotation.sin)),
        pairs_(rotation.cos.size(1)) {}

  void turn(int64_t token, const Rows& from, const Rows& to, float sign) const {
    simd().rotate(from, to, heads, norm.width, static_cast<const float*>(cos_.at(token).data),
                  static_cast<const float*>(sin_.at(token).data), pairs_, sign);
  }

  // Scratch for one token's heads in fp32, between the norm and the rotation.
  Rows between() const {
    thread_local Scratch scratch;
    return {scratch.floats(heads * norm.width), norm.width};
  }

  const int64_t heads;
  const at::Tensor gain;
  const NormRow norm;

 private:
  Rows cos_;
  Rows sin_;
  int64_t pairs_;
};

}  // namespace

void rope_forward(const at::Tensor& out, const at::Tensor& x, const Rotation& rotation) {
  const Rotor rotor(rotation, x);
  const Heads from(x);
  const Heads to(out);
  for_each_token(x, [&](int64_t t) {
    from.prefetch_after(t, rotor.heads);
    if (!rotor.norm.gain) return rotor.turn(t, from.of(t), to.of(t), 1);
    const Rows normed = rotor.between();
    for (int64_t head = 0; head < rotor.heads; ++head) {
      float stats[2];
      simd().norm_forward(rotor.norm, from.of(t).at(head), {}, {}, normed.at(head), stats);
    }
    rotor.turn(t, normed, to.of(t), 1);
  });
}

void rope_backward(const at::Tensor& gradient, const at::Tensor& x, const Rotation& rotation) {
  const Rotor rotor(rotation, gradient);
  const Heads gradients(gradient);
  const Heads inputs(rotor.norm.gain ? x : at::Tensor());
  for_each_token(gradient, [&](int64_t t) {
    gradients.prefetch_after(t, rotor.heads);
    if (!rotor.norm.gain) return rotor.turn(t, gradients.of(t), gradients.of(t), -1);
    const Rows d_normed = rotor.between();
    rotor.turn(t, gradients.of(t), d_normed, -1);
    for (int64_t head = 0; head < rotor.heads; ++head) {
      const Rows input = inputs.of(t).at(head);
      float stats[2];
      simd().norm_forward(rotor.norm, input, {}, {}, {}, stats);
      simd().norm_backward(rotor.norm, d_normed.at(head), {}, input, stats, gradients.of(t).at(head));
    }
  });
}

}  // namespace upcast::kernels::cpu
