#include "src/model/layers/linear.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <ranges>

#include "src/support/error.h"

namespace upcast {

using kernels::Direction;

LinearShape select_linear(AdapterSet& set, const BaseLayout& layout, const std::string& module,
                          const WeightRequest& weight, bool in_all_linear) {
  const bool as_module = set.targets.adapts_module(module, in_all_linear);
  const bool as_parameter = set.targets.adapts_parameter(module + ".weight");
  if (as_module && as_parameter) {
    throw InputError(
        "both adapter.target_modules and adapter.target_parameters select {}. Leave it to one of "
        "them; target_modules is all-linear unless it is set, and may be []",
        module);
  }
  if (weight.transposed && (as_parameter || (as_module && set.config.type != AdapterType::lora))) {
    throw InputError(
        "{} is a Conv1D, on which PEFT can load only LoRA and DoRA chosen by adapter.target_modules", module);
  }
  const std::vector<int64_t> shape = weight.part_shape();
  return {.module = module,
          .target = as_parameter ? module + ".weight" : module,
          .in = shape[weight.transposed ? 0 : 1],
          .out = shape[weight.transposed ? 1 : 0],
          .adapted = as_module || as_parameter,
          .read_weight =
              [&layout, weight] { return weight.transposed ? layout.read(weight).t() : layout.read(weight); },
          .weight = weight};
}

Linear::Linear(std::vector<Part> parts, PerSet<ProjectionAdapters> adapters)
    : parts_(std::move(parts)), adapters_(std::move(adapters)) {
  for (int64_t column = 0; Part& part : parts_) {
    name_ += name_.empty() ? part.module : ", " + leaf_name(part.module);
    part.column = std::exchange(column, column + part.out);
  }
}

Linear Linear::declare(Builder& builder, const std::vector<std::string>& modules,
                       const std::vector<WeightRequest>& weights, bool bias, bool in_all_linear) {
  std::vector<Part> parts;
  std::vector<WeightId> ids;
  std::vector<PerSet<bool>> adapted(modules.size());
  std::vector<std::vector<LinearShape>> shapes(builder.sets.size());
  for (size_t i = 0; i < modules.size(); ++i) {
    const WeightRequest& request = weights[i];
    for (AdapterSet& set : builder.sets) {
      shapes[set.index].push_back(select_linear(set, builder.layout, modules[i], request, in_all_linear));
      adapted[i].put(set, shapes[set.index].back().adapted);
    }
    parts.push_back({.module = modules[i],
                     .out = request.shape[request.transposed ? 1 : 0],
                     .transposed = request.transposed,
                     .weight = builder.weight(modules[i], request, /*decays=*/true)});
    ids.push_back(parts.back().weight.id);
  }
  // Biases come after all the weights, which are then adjacent and can be multiplied as one matrix.
  for (size_t i = 0; bias && i < parts.size(); ++i)
    parts[i].bias = builder.bias(modules[i], parts[i].out, adapted[i]);

  Linear linear(std::move(parts), {});
  bool has_lora = false;
  for (AdapterSet& set : builder.sets) {
    linear.adapters_.put(set, add_adapters(set, shapes[set.index]));
    linear.add_edits(set);
    has_lora |= !linear.adapters_[set].lora.members.empty();
  }
  if (has_lora && weights.front().role == WeightRole::projection) builder.layout.fuse(ids);
  return linear;
}

Linear Linear::projections(Builder& builder, const std::vector<std::string>& modules, int64_t in,
                           const std::vector<int64_t>& widths, bool bias) {
  const bool transposed = builder.spec.transposed_projections;
  std::vector<WeightRequest> weights;
  weights.reserve(modules.size());
  for (size_t i = 0; i < modules.size(); ++i) {
    weights.push_back({.name = modules[i] + ".weight",
                       .shape = {transposed ? in : widths[i], transposed ? widths[i] : in},
                       .role = WeightRole::projection,
                       .transposed = transposed});
  }
  return declare(builder, modules, weights, bias, /*in_all_linear=*/true);
}

Linear Linear::unquantised(Builder& builder, const std::string& module, const WeightRequest& weight,
                           bool bias, bool in_all_linear) {
  return declare(builder, {module}, {weight}, bias, in_all_linear);
}

Linear Linear::without_adapters(Builder& builder, const std::string& module, int64_t in, int64_t out,
                                bool bias) {
  Linear linear = declare(builder, {module}, {{module + ".weight", {out, in}, WeightRole::projection}}, bias,
                          /*in_all_linear=*/false);
  for (const AdapterSet& set : builder.sets) {
    if (linear.adapters_[set].empty()) continue;
    throw InputError(
        "the adapter's targets select {}, on which PEFT loads no adapter. Leave {} out of "
        "adapter.target_modules, as all-linear does",
        module, leaf_name(module));
  }
  return linear;
}

void Linear::add_edits(AdapterSet& set) const {
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (auto change = delta(set, i))
      set.edits.emplace_back([id = parts_[i].weight.id, change] { return WeightEdit{id, "", change}; });
  }
  for (const LoraFactors& lora : adapters_[set].lora.members) {
    const ModuleWeight& bias = std::ranges::find(parts_, lora.column, &Part::column)->bias;
    if (!lora.bias || !bias) continue;
    set.mergeable_biases.insert(lora.bias);
    set.edits.emplace_back([id = bias.id, lora] {
      return WeightEdit{id, "", [lora](const at::Tensor&) { return lora.bias->fp32().mul(lora.scale); }};
    });
  }
}

std::function<at::Tensor(const at::Tensor&)> Linear::delta(const AdapterSet& set, size_t part) const {
  auto of_weight = adapters_[set].delta(parts_[part].column);
  if (!of_weight || !parts_[part].transposed) return of_weight;
  return [of_weight](const at::Tensor& base) { return of_weight(base.t()).t().contiguous(); };
}

bool Linear::needs_input(const StagePass& pass) const {
  return !pass.own(adapters_).empty() ||
         std::ranges::any_of(parts_, [&](const Part& part) { return pass.trained(part.weight) != nullptr; });
}

Footprint Linear::footprint(const StagePass& pass, bool has_spare) const {
  const ProjectionAdapters& adapters = pass.own(adapters_);
  Footprint all = has_spare && spare(pass) > 0 ? Footprint() : adapters.lora.footprint(pass);
  for (const auto& [column, adapter] : adapters.others) all += adapter->footprint(pass);
  return all;
}

Footprint Linear::footprint_with_input(const StagePass& pass, int64_t width) const {
  return footprint(pass) + Footprint{.kept = needs_input(pass) ? pass.bytes(width + spare(pass)) : 0};
}

kernels::Matrix Linear::matrix(const StagePass& pass, const Part& part) const {
  kernels::Matrix weight = pass.matrix(part.weight);
  if (pass.trained(part.weight)) weight.transposed = part.transposed;
  return weight;
}

kernels::Linear Linear::base_of(const StagePass& pass, std::span<const Part> parts,
                                std::vector<kernels::Matrix>& weights) const {
  kernels::Compute compute = pass.compute;
  for (const Part& part : parts) {
    weights.push_back(matrix(pass, part));
    if (pass.trained(part.weight)) compute = pass.without_fp8().compute;
  }
  return {.parts = weights, .compute = compute};
}

at::Tensor Linear::base_product(const StagePass& pass, const at::Tensor& x, const Part& part,
                                Direction direction) const {
  std::vector<kernels::Matrix> weights;
  const kernels::Linear base = base_of(pass, {&part, 1}, weights);
  return pass.kernels->frozen_product(*pass.context, x, base.parts, direction, base.compute, {});
}

at::Tensor Linear::bias(const StagePass& pass) const {
  if (!parts_.front().bias) return {};
  std::vector<at::Tensor> biases;
  biases.reserve(parts_.size());
  for (const Part& part : parts_) biases.push_back(pass.vector(part.bias));
  return (biases.size() == 1 ? biases.front() : at::cat(biases)).to(pass.dtype());
}

at::Tensor Linear::unfused_outputs(const StagePass& pass, const at::Tensor& x) const {
  std::vector<at::Tensor> outputs;
  outputs.reserve(parts_.size());
  for (const Part& part : parts_) {
    const LinearAdapter* adapter = pass.own(adapters_).other_at(part.column);
    outputs.push_back(adapter ? adapter->forward(pass, x, matrix(pass, part))
                              : base_product(pass, x, part, Direction::forward));
  }
  at::Tensor y = outputs.size() == 1 ? outputs[0] : at::cat(outputs, 1);
  return parts_.front().bias ? y.add_(bias(pass)) : y;
}

at::Tensor Linear::forward(const StagePass& pass, const at::Tensor& x) const {
  for (const Part& part : parts_) {
    pass.probe_weight(part.module, part.weight);
    pass.probe_weight(part.module, part.bias);
  }

  const ProjectionAdapters& adapters = pass.own(adapters_);
  at::Tensor y;
  if (adapters.others.empty()) {
    std::vector<kernels::Matrix> weights;
    kernels::Linear base = base_of(pass, parts_, weights);
    base.bias = bias(pass);
    const kernels::LinearResult result = adapters.lora.forward(pass, x, base);
    if (!adapters.lora.members.empty()) pass.probe_forward(name_, "adapter", result.thin);
    y = result.out;
  } else {
    y = unfused_outputs(pass, x);
  }
  pass.probe_forward(name_, "product", y);
  return y;
}

at::Tensor Linear::backward(const StagePass& pass, const at::Tensor& x, const at::Tensor& dy) const {
  std::vector<kernels::Matrix> weights;
  const ProjectionAdapters& adapters = pass.own(adapters_);
  const bool fused = adapters.others.empty();
  at::Tensor dx = fused ? adapters.lora.backward(pass, x, dy, base_of(pass, parts_, weights)) : at::Tensor();
  for (const Part& part : std::views::reverse(parts_)) {
    const auto d_out = [&] { return dy.narrow(1, part.column, part.out); };
    if (const Parameter* bias = pass.trained(part.bias))
      bias->gradient.add_(d_out().sum(0, false, at::kFloat));
    if (const Parameter* weight = pass.trained(part.weight))
      pass.add_product(part.transposed ? weight->gradient.t() : weight->gradient, d_out().t(), x);
    if (fused) continue;
    const LinearAdapter* adapter = adapters.other_at(part.column);
    const at::Tensor share = adapter ? adapter->backward(pass, x, d_out(), matrix(pass, part))
                                     : base_product(pass, d_out(), part, Direction::backward);
    dx = dx.defined() ? dx.add_(share) : share;
  }
  pass.probe_backward(name_, "product", dx);
  return dx;
}

}  // namespace upcast
