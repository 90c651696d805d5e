#include "src/model/layers/head_transform.h"

#include <ATen/ops/empty.h>

namespace upcast {

HeadTransform::HeadTransform(Builder& builder, int64_t heads, int64_t head_dim,
                             const std::optional<NormSpec>& norm, bool spans_heads,
                             std::optional<size_t> rope)
    : width_(heads * head_dim),
      norm_(Norm::if_any(builder, norm, spans_heads ? width_ : head_dim)),
      rope_(rope),
      may_fuse_(rope && norm && norm->affine && !norm->centered && !spans_heads) {}

kernels::HeadRotation HeadTransform::start_forward(const StagePass& pass, const at::Tensor& x) const {
  at::Tensor in = x;
  if (norm_ && !fused(pass)) in = norm_->forward(pass, flat(x), {}, {x.scalar_type()}).out.view(x.sizes());
  if (fused(pass) && pass.probe) {
    // A probe cannot see into the RoPE kernel, so the norm also runs alone, and its result is dropped.
    StagePass probed = pass;
    probed.tape = nullptr;
    norm_->forward(probed, flat(x), {}, {x.scalar_type()});
  }
  return {.out = fused(pass) ? at::empty(x.sizes(), x.options()) : in, .in = in, .rotation = rotation(pass)};
}

kernels::Rotation HeadTransform::rotation(const StagePass& pass) const {
  if (!rope_) return {};
  kernels::Rotation rotation = pass.tokens->rotations[*rope_];
  if (fused(pass)) {
    const kernels::NormWeights weights = norm_->weights(pass);
    rotation.gain = weights.gain;
    rotation.eps = weights.eps;
    rotation.gain_offset = weights.gain_offset;
  }
  return rotation;
}

void HeadTransform::finish_backward(const StagePass& pass, const at::Tensor& gradient) const {
  if (norm_ && !fused(pass))
    gradient.copy_(norm_->backward(pass, flat(gradient), {}).sum.view(gradient.sizes()));
}

Footprint HeadTransform::footprint(const StagePass& pass) const {
  if (!norm_) return {};
  const int64_t by_norm = fused(pass) ? 0 : norm_->footprint(pass.bytes(1)).kept * (width_ / norm_->width());
  return {.kept = pass.bytes(width_) + by_norm};
}

}  // namespace upcast
