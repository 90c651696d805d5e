// LoRA on a parameter [experts, out, in]: a pair of factors per expert. W + delta is never formed in
// training.
#pragma once

#include <span>

#include "src/adapter/adapter.h"
#include "src/adapter/pass.h"

namespace upcast {

// For any parameter [experts, out, in]: its matrices, and its gradient from a product's input and output.
std::vector<kernels::Matrix> expert_matrices(const Parameter& parameter);
void add_expert_gradients(const Pass& pass, const Parameter& parameter, const at::Tensor& x,
                          std::span<const int64_t> counts, const at::Tensor& dy, float scale);

class ExpertLora {
 public:
  ExpertLora(Adapter& adapter, const LinearShape& shape, int64_t experts);

  // The rows of `x` are sorted by expert, counts[e] of them for expert e.
  void forward(const Pass& pass, const at::Tensor& x, std::span<const int64_t> counts,
               const at::Tensor& y) const;
  // Adds to the factors' gradients and to `dx`.
  void backward(const Pass& pass, const at::Tensor& x, std::span<const int64_t> counts, const at::Tensor& dy,
                const at::Tensor& dx) const;

  at::Tensor delta(int64_t expert) const;  // fp32 [out, in]

 private:
  const Parameter* a_;  // [experts, r, in]
  const Parameter* b_;  // [experts, out, r]
  float scale_;
};

}  // namespace upcast
