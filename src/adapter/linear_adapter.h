// The adapter types that cannot join the frozen GEMM as a low-rank term (DoRA, LoHa, LoKr and OFT), and so
// compute their module's output themselves.
#pragma once

#include <memory>

#include "src/adapter/adapter_set.h"
#include "src/pass/pass.h"

namespace upcast {

class LinearAdapter {
 public:
  virtual ~LinearAdapter() = default;

  // The module's output, without its bias.
  virtual at::Tensor forward(const Pass& pass, const at::Tensor& x, const kernels::Matrix& base) const = 0;
  // Adds to the parameters' gradients, and returns that of `x`.
  virtual at::Tensor backward(const Pass& pass, const at::Tensor& x, const at::Tensor& dy,
                              const kernels::Matrix& base) const = 0;
  // Excludes `x`, which the module itself keeps for backward.
  virtual Footprint footprint(const Pass& pass) const = 0;
  // What a merge adds to `weight`. Both are fp32 [out, in].
  virtual at::Tensor delta(const at::Tensor& weight) const = 0;
};

std::unique_ptr<LinearAdapter> add_dora(AdapterSet& adapter, const LinearShape& shape);
std::unique_ptr<LinearAdapter> add_loha(AdapterSet& adapter, const LinearShape& shape);
std::unique_ptr<LinearAdapter> add_lokr(AdapterSet& adapter, const LinearShape& shape);
std::unique_ptr<LinearAdapter> add_oft(AdapterSet& adapter, const LinearShape& shape);

}  // namespace upcast
