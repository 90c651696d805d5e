// Chooses each token's experts, and their weights. It is fp32 under any compute type, because a rounding
// error here changes the experts.
#pragma once

#include "src/model/layers/experts.h"
#include "src/model/layers/gate.h"
#include "src/model/layers/linear.h"

namespace upcast {

class Router {
 public:
  Router(Builder& builder, const ExpertsSpec& layer);
  // Call it once the experts are declared: the bias follows their weights in the unit.
  void add_choice_bias(Builder& builder, const ExpertsSpec& layer);

  kernels::Routing forward(const StagePass& pass, const at::Tensor& x) const;
  // The gradient of `x` through the logits, in fp32.
  at::Tensor backward(const StagePass& pass, const at::Tensor& x, const kernels::Routing& routing,
                      const kernels::RoutingGradients& gradients) const;
  Footprint footprint(const StagePass& pass) const;
  kernels::RoutingSpec routing_spec(const StagePass& pass) const;

 private:
  at::Tensor input(const StagePass& pass, const at::Tensor& x) const;

  RouterSpec spec_;
  std::string layer_;
  int64_t experts_;
  Linear linear_;
  int64_t load_;  // the offset of its counters
  std::optional<Gain> gain_;
  ModuleWeight expert_scales_;
  ModuleWeight choice_bias_;
};

}  // namespace upcast
