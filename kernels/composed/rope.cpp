// RoPE on several sets of heads, as one call of rope_forward or rope_backward for each.
#include "kernels/kernels.h"

namespace upcast::kernels {

void Kernels::rotate_heads(std::span<const HeadRotation> heads, Direction direction) const {
  if (fused.rotate_heads) return fused.rotate_heads(heads, direction);
  for (const HeadRotation& job : heads) {
    const bool turns = job.rotation.cos.defined();
    if (turns && direction == Direction::forward) {
      rope_forward(job.out, job.in, job.rotation);
      continue;
    }
    if (!job.out.is_same(job.in)) job.out.copy_(job.in);
    if (turns) rope_backward(job.out, job.x, job.rotation);
  }
}

}  // namespace upcast::kernels
