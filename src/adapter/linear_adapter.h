// The adapter types that are more than a low-rank sum, and so take over their module's product.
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
  // Besides `x`, which the module keeps.
  virtual Footprint footprint(const Pass& pass) const = 0;
  // What a merge adds to `weight`. Both are fp32 [out, in].
  virtual at::Tensor delta(const at::Tensor& weight) const = 0;
};

std::unique_ptr<LinearAdapter> add_dora(AdapterSet& adapter, const LinearShape& shape);
std::unique_ptr<LinearAdapter> add_loha(AdapterSet& adapter, const LinearShape& shape);
std::unique_ptr<LinearAdapter> add_lokr(AdapterSet& adapter, const LinearShape& shape);
std::unique_ptr<LinearAdapter> add_oft(AdapterSet& adapter, const LinearShape& shape);

}  // namespace upcast
