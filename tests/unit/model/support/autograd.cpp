#include "tests/unit/model/support/autograd.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <fmt/format.h>

#include <cmath>

namespace upcast::testing {
namespace {

at::Tensor expert_output(const at::Tensor& x, const kernels::Linear& linear, int64_t expert) {
  const auto own = [&](const at::Tensor& all) { return linear.ends.defined() ? all[expert] : all; };
  std::vector<at::Tensor> weights;
  for (const kernels::Matrix& part : linear.parts_of(expert))
    weights.push_back(part.transposed ? part.data.t() : part.data);
  at::Tensor y = x.mm(at::cat(weights).t());
  for (const kernels::LowRank& lora : linear.loras) {
    const at::Tensor dropped =
        linear.dropout == 0
            ? x
            : kernels::reference_kernels().dropout(x, linear.token_keys, lora.dropout_key, linear.dropout);
    const at::Tensor term = dropped.mm(own(lora.a).t()).mm(own(lora.b).t()) * lora.scale;
    y = y + at::constant_pad_nd(term, {lora.column, y.size(1) - lora.column - term.size(1)});
  }
  return linear.bias.defined() ? y + own(linear.bias) : y;
}

kernels::LinearResult linear_forward(kernels::Context& /*context*/, const at::Tensor& x,
                                     const kernels::Linear& linear) {
  if (!linear.ends.defined()) return {expert_output(x, linear, 0)};
  std::vector<at::Tensor> outputs;
  for (int64_t expert = 0, begin = 0; expert < linear.experts(); ++expert) {
    const auto end = linear.ends[expert].item<int64_t>();
    outputs.push_back(expert_output(x.slice(0, std::exchange(begin, end), end), linear, expert));
  }
  return {at::cat(outputs)};
}

// It leaves the logits as they are, which serves a forward without a gradient of its own.
at::Tensor softmax_chunk(const at::Tensor& logits, const at::Tensor& targets, float softcap) {
  const at::Tensor z = softcap > 0 ? (logits / softcap).tanh() * softcap : logits;
  const at::Tensor is_target = at::arange(z.size(1), targets.options()) == targets.unsqueeze(1);
  const at::Tensor largest = z.detach().amax(1, true);
  return at::cat({largest, ((z - largest).exp() * ~is_target).sum(1, true), (z * is_target).sum(1, true)}, 1);
}

double norm_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.norm().item<double>() : 0;
}

}  // namespace

const kernels::Kernels& differentiable_kernels() {
  static const kernels::Kernels kKernels = [] {
    kernels::Kernels own = kernels::reference_kernels();
    own.fused.linear_forward = linear_forward;
    own.softmax_chunk = softmax_chunk;
    return own;
  }();
  return kKernels;
}

void randomise(Parameters& parameters, at::ScalarType activation_dtype) {
  parameters.allocate(at::kCPU, at::kFloat, activation_dtype);
  parameters.values().normal_(0, 0.15, at::detail::createCPUGenerator(1));
  parameters.refresh_working();
}

void track(Parameters& parameters) {
  parameters.values().set_requires_grad(true);
  parameters.share(parameters);  // autograd follows only the views that are made from now on
}

void GradientComparison::add(const std::string& name, const at::Tensor& by_backward,
                             const at::Tensor& by_autograd) {
  const bool both = by_backward.defined() && by_autograd.defined();
  entries_.push_back({name,
                      both ? norm_of(by_backward - by_autograd) : norm_of(by_backward) + norm_of(by_autograd),
                      norm_of(by_autograd)});
}

void GradientComparison::add(const Parameters& tracked) {
  const at::Tensor& all = tracked.values().grad();
  for (const Parameter& parameter : tracked.all()) {
    add(parameter.name, parameter.gradient,
        all.defined() ? all.narrow(0, parameter.offset, parameter.size()).view(parameter.shape) : all);
  }
}

std::vector<std::string> GradientComparison::differences() const {
  double largest = 0;
  for (const Entry& entry : entries_) largest = std::max(largest, entry.size);
  if (!(largest > 0)) return {"autograd found no gradient"};
  std::vector<std::string> lines;
  for (const auto& [name, error, size] : entries_) {
    // The second term is for gradients that are zero but for rounding, such as that of the keys' bias.
    if (error <= 1e-4 * size + 1e-6 * largest) continue;
    lines.push_back(fmt::format("{}: off by {:.3g} in a norm of {:.3g}", name, error, size));
  }
  return lines;
}

}  // namespace upcast::testing
