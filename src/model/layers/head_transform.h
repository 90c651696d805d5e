// What attention does to each head of its queries, keys or values before it uses them: a norm, and then RoPE.
// Either may be absent.
#pragma once

#include "src/model/layers/norm.h"

namespace upcast {

class HeadTransform {
 public:
  // The norm covers one head, or all of them if `spans_heads`. `rope` is an index into ModelSpec::ropes.
  HeadTransform(Builder& builder, int64_t heads, int64_t head_dim, const std::optional<NormSpec>& norm,
                bool spans_heads, std::optional<size_t> rope);

  // Applies the norm unless the RoPE kernel will, and returns that kernel's arguments. `x` is
  // [tokens, heads, head_dim], and is overwritten if there is no norm.
  kernels::HeadRotation start_forward(const StagePass& pass, const at::Tensor& x) const;
  // What backward needs of `x`.
  at::Tensor kept(const StagePass& pass, const at::Tensor& x) const { return fused(pass) ? x : at::Tensor(); }
  kernels::Rotation rotation(const StagePass& pass) const;
  // In place, after the RoPE kernel's backward.
  void finish_backward(const StagePass& pass, const at::Tensor& gradient) const;
  // Whether `x` itself lives until backward, as the result or beside it. A norm of its own keeps a copy.
  bool keeps_input(const StagePass& pass) const { return !norm_ || fused(pass); }
  // Excludes `x`.
  Footprint footprint(const StagePass& pass) const;

 private:
  // The RoPE kernel can apply an RMSNorm to each head, but gives its gain no gradient.
  bool fused(const StagePass& pass) const { return may_fuse_ && !norm_->trains(pass); }
  at::Tensor flat(const at::Tensor& x) const { return x.contiguous().view({-1, norm_->width()}); }

  int64_t width_;
  std::optional<Norm> norm_;
  std::optional<size_t> rope_;
  bool may_fuse_;
};

}  // namespace upcast
