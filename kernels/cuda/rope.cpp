#include <array>

#include "kernels/cuda/operations.h"
#include "kernels/cuda/rope_args.h"

namespace upcast::kernels::cuda {

void rotate_heads(std::span<const HeadRotation> heads, Direction direction) {
  TORCH_CHECK(heads.size() <= RopeArgs::kMost, "RoPE takes at most ", RopeArgs::kMost, " sets of heads.");
  RopeArgs args{.backward = direction == Direction::backward};
  for (const HeadRotation& job : heads) {
    const Rotation& rotation = job.rotation;
    args.sets[args.count++] = {.out = activation_rows(job.out),
                               .in = activation_rows(job.in),
                               .x = activation_rows(job.x),
                               .cos = floats(rotation.cos),
                               .sin = floats(rotation.sin),
                               .gain = {array(rotation.gain), rotation.gain_offset},
                               .eps = rotation.eps,
                               .tokens = job.out.size(0),
                               .heads = static_cast<int>(job.out.size(1)),
                               .head_dim = static_cast<int>(job.out.size(2)),
                               .pairs = rotation.cos.defined() ? static_cast<int>(rotation.cos.size(1)) : 0};
  }
  launch(args);
}

void rope_forward(const at::Tensor& out, const at::Tensor& x, const Rotation& rotation) {
  rotate_heads(std::array{HeadRotation{out, x, {}, rotation}}, Direction::forward);
}

void rope_backward(const at::Tensor& gradient, const at::Tensor& x, const Rotation& rotation) {
  rotate_heads(std::array{HeadRotation{gradient, gradient, x, rotation}}, Direction::backward);
}

}  // namespace upcast::kernels::cuda
