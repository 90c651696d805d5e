// What a sublayer adds to the residual stream: attention, a feed-forward layer, or experts. A new kind of
// layer is a spec, a Branch, and an overload of make_branch(Builder&, const Spec&) that joins the two.
#pragma once

#include <memory>

#include "src/model/builder.h"

namespace upcast {

// Inputs, outputs and their gradients are [tokens, hidden], in the activation dtype.
class Branch {
 public:
  virtual ~Branch() = default;
  // It may read what earlier modules have put in `shared`, and put tensors there for later ones.
  virtual at::Tensor forward(const StagePass& pass, const at::Tensor& x, SharedTensors& shared) const = 0;
  // Returns the gradient of `x`. It adds to the gradients of the shared tensors that it read, and takes those
  // of the ones that it put.
  virtual at::Tensor backward(const StagePass& pass, const at::Tensor& dy,
                              SharedTensors& gradients) const = 0;

  // Excludes `x`, which the sublayer counts if keeps_input().
  virtual Footprint footprint(const StagePass& pass) const = 0;
  virtual bool keeps_input(const StagePass& pass) const = 0;
  // Whether it waits for other ranks, and so calls StagePass::meanwhile.
  virtual bool waits(const StagePass& /*pass*/) const { return false; }
};

}  // namespace upcast
