#include "src/adapter/expert_lora.h"

#include "src/adapter/lora.h"

namespace upcast {
namespace {

using kernels::Direction;

// The factors go through the grouped product in the activation dtype, as other adapters' products do.
at::Tensor grouped(const Pass& pass, const at::Tensor& x, std::span<const int64_t> counts,
                   const Parameter& factor, Direction direction) {
  const auto compute = pass.dtype() == at::kFloat ? kernels::Compute::fp32 : kernels::Compute::bf16;
  return pass.kernels->expert_product(x, counts, expert_matrices(factor), direction, compute);
}

}  // namespace

std::vector<kernels::Matrix> expert_matrices(const Parameter& parameter) {
  std::vector<kernels::Matrix> parts;
  for (const at::Tensor& matrix : parameter.working.unbind(0)) {
    const bool aligned = matrix.storage_offset() * matrix.element_size() % 16 == 0;
    parts.push_back(kernels::Matrix::dense(aligned ? matrix : matrix.clone()));
  }
  return parts;
}

void add_expert_gradients(const Pass& pass, const Parameter& parameter, const at::Tensor& x,
                          std::span<const int64_t> counts, const at::Tensor& dy, float scale) {
  int64_t first = 0;
  for (int64_t expert = 0; expert < std::ssize(counts); first += counts[expert++]) {
    if (counts[expert] == 0) continue;
    pass.add_product(parameter.gradient[expert], dy.narrow(0, first, counts[expert]).t(),
                     x.narrow(0, first, counts[expert]), scale);
  }
}

ExpertLora::ExpertLora(Adapter& adapter, const LinearShape& shape, int64_t experts)
    : scale_(lora_scale(adapter, shape.target)) {
  const int64_t rank = adapter.targets.rank(shape.target);
  a_ = &adapter.parameters.add({.name = shape.module + ".lora_A.weight",
                                .shape = {experts, rank, shape.in},
                                .initialise = lora_a_initialiser(adapter, rank),
                                .layout = FileLayout::expert_a});
  b_ = &adapter.parameters.add({.name = shape.module + ".lora_B.weight",
                                .shape = {experts, shape.out, rank},
                                .layout = FileLayout::expert_b});
}

void ExpertLora::forward(const Pass& pass, const at::Tensor& x, std::span<const int64_t> counts,
                         const at::Tensor& y) const {
  const at::Tensor thin = grouped(pass, x, counts, *a_, Direction::forward);
  y.add_(grouped(pass, thin, counts, *b_, Direction::forward), scale_);
  pass.save({thin});
}

void ExpertLora::backward(const Pass& pass, const at::Tensor& x, std::span<const int64_t> counts,
                          const at::Tensor& dy, const at::Tensor& dx) const {
  const at::Tensor thin = pass.restore()[0];
  const at::Tensor d_thin = grouped(pass, dy, counts, *b_, Direction::backward);
  dx.add_(grouped(pass, d_thin, counts, *a_, Direction::backward), scale_);
  add_expert_gradients(pass, *b_, thin, counts, dy, scale_);
  add_expert_gradients(pass, *a_, x, counts, d_thin, scale_);
}

at::Tensor ExpertLora::delta(int64_t expert) const {
  return b_->value[expert].to(at::kFloat).mm(a_->value[expert].to(at::kFloat)).mul_(scale_);
}

}  // namespace upcast
