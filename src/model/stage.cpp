#include "src/model/stage.h"

#include <fmt/format.h>

#include <ranges>

namespace upcast {

kernels::Matrix StagePass::matrix(const ModuleWeight& weight) const {
  const Parameter* copy = trained(weight);
  return copy ? kernels::Matrix::dense(copy->as(dtype())) : weights->matrix(weight.id);
}

at::Tensor StagePass::vector(const ModuleWeight& weight) const {
  if (!weight) return {};
  const Parameter* copy = trained(weight);
  return copy ? copy->value : weights->tensor(weight.id);
}

StagePass StagePass::with_rows(const Rows& other) const {
  StagePass pass = *this;
  pass.rows = other;
  return pass;
}

StagePass StagePass::with_compute(kernels::Compute other) const {
  StagePass pass = *this;
  pass.compute = other;
  return pass;
}

StagePass StagePass::without_fp8() const {
  return with_compute(compute == kernels::Compute::fp8 ? kernels::Compute::bf16 : compute);
}

StagePass StagePass::untaped() const {
  StagePass pass = *this;
  pass.tape = nullptr;
  pass.probe = nullptr;
  return pass;
}

void StagePass::probe_forward(const std::string& name, const char* operation,
                              const at::Tensor& result) const {
  if (probe)
    probe->check(fmt::format("{} ({}, forward)", name, operation), TensorKind::activation, result, rows);
}

void StagePass::probe_backward(const std::string& name, const char* operation,
                               const at::Tensor& result) const {
  if (probe)
    probe->check(fmt::format("{} ({}, backward)", name, operation), TensorKind::gradient, result, rows);
}

void StagePass::probe_weight(const std::string& name, const ModuleWeight& weight) const {
  if (!probe || !probe->checks_weights() || !weight) return;
  const Parameter* copy = trained(weight);
  const at::Tensor values = copy ? copy->value : widen(weights->matrix(weight.id));
  // A weight belongs to no example, so the first one is named.
  probe->check(name + " (weight, read in forward)", copy ? TensorKind::trainable : TensorKind::base_weight,
               values, rows.narrow(0, std::min<int64_t>(1, rows.size())));
}

void PlacedStage::serve_forward(const StagePass& pass) const {
  for (const ExpertHost* layer : experts) layer->serve_forward(pass);
}

void PlacedStage::serve_backward(const StagePass& pass) const {
  for (const ExpertHost* layer : std::views::reverse(experts)) layer->serve_backward(pass);
}

}  // namespace upcast
