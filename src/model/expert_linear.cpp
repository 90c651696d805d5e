#include "src/model/expert_linear.h"

#include <fmt/format.h>

namespace upcast {
namespace {

using kernels::Direction;

std::vector<WeightRequest> requests_of(const BaseSource& source, const ExpertsSpec& spec,
                                       const std::string& leaf, const std::vector<std::string>& separate,
                                       int64_t out, int64_t in) {
  const std::string fused = expert_layer_tensor(source, spec, "experts." + leaf);
  std::vector<WeightRequest> requests;
  for (int64_t expert = 0; expert < spec.count; ++expert) {
    if (source.contains(fused)) {
      requests.push_back({fused, {spec.count, out, in}, WeightRole::projection, false, expert});
      continue;
    }
    for (const std::string& part : separate) {
      requests.push_back(
          {expert_layer_tensor(source, spec, fmt::format("experts.{}.{}.weight", expert, part)),
           {out / std::ssize(separate), in},
           WeightRole::projection});
    }
  }
  return requests;
}

}  // namespace

std::string expert_layer_tensor(const BaseSource& source, const ExpertsSpec& spec, const std::string& name) {
  const std::string in_memory = spec.module + "." + name;
  return source.contains(in_memory) ? in_memory : spec.file_module + "." + name;
}

ExpertLinear::ExpertLinear(Builder& builder, const ExpertsSpec& spec, Kind kind) {
  const bool gate_up = kind == Kind::gate_up;
  const std::string module = spec.module + ".experts";
  const std::string leaf = gate_up ? "gate_up_proj" : "down_proj";
  name_ = module + "." + leaf;
  const int64_t out = gate_up ? 2 * spec.width : builder.spec.hidden;
  const int64_t in = gate_up ? builder.spec.hidden : spec.width;
  const std::vector<WeightRequest> requests =
      requests_of(builder.layout.source(), spec, leaf,
                  gate_up ? std::vector{spec.file_gate, spec.file_up} : std::vector{spec.file_down}, out, in);
  const int64_t parts = std::ssize(requests) / spec.count;

  Targets& targets = builder.adapter.targets;
  if (targets.saves(module)) {
    trained_ = &builder.adapter.parameters.add(
        {.name = name_,
         .shape = {spec.count, out, in},
         .initialise = [base = &builder.layout, requests](const at::Tensor& values, const at::Generator&) {
           const at::Tensor by_request = values.view({std::ssize(requests), -1, values.size(2)});
           for (size_t i = 0; i < requests.size(); ++i) by_request[i].copy_(base->read(requests[i]));
         }});
  }
  if (targets.adapts_parameter(name_)) {
    // PEFT wraps the module once per targeted parameter, so the first one's keys lie one wrapper further in.
    const bool inner = gate_up && targets.adapts_parameter(module + ".down_proj");
    lora_.emplace(builder.adapter, LinearShape{module + (inner ? ".base_layer" : ""), name_, in, out},
                  spec.count);
  }

  for (int64_t i = 0; i < std::ssize(requests); ++i) {
    const WeightId id = trained_ ? builder.layout.add_replaced(requests[i]) : builder.frozen(requests[i]).id;
    weights_.push_back(id);
    const auto its_rows = [=](const at::Tensor& matrix) { return matrix.chunk(parts)[i % parts]; };
    if (trained_) {
      builder.edits.emplace_back([=, trained = trained_] {
        return WeightEdit{.weight = id, .replacement = its_rows(trained->value[i / parts])};
      });
    } else if (lora_) {
      builder.edits.emplace_back([=, lora = *lora_] {
        return WeightEdit{.weight = id,
                          .delta = [=](const at::Tensor&) { return its_rows(lora.delta(i / parts)); }};
      });
    }
  }
}

at::Tensor ExpertLinear::base_product(const StagePass& pass, const at::Tensor& x,
                                      std::span<const int64_t> counts, Direction direction) const {
  if (trained_)
    return pass.kernels->expert_product(x, counts, expert_matrices(*trained_), direction,
                                        pass.without_fp8().compute);
  std::vector<kernels::Matrix> parts;
  parts.reserve(weights_.size());
  for (const WeightId id : weights_) parts.push_back(pass.weights->matrix(id));
  return pass.kernels->expert_product(x, counts, parts, direction, pass.compute);
}

at::Tensor ExpertLinear::forward(const StagePass& pass, const at::Tensor& x,
                                 std::span<const int64_t> counts) const {
  if (pass.probe) {
    const size_t parts = weights_.size() / counts.size();
    for (size_t i = 0; i < weights_.size(); ++i) {
      if (counts[i / parts] > 0)
        pass.probe_weight(fmt::format("{}, expert {}", name_, i / parts), {weights_[i], trained_});
    }
  }
  at::Tensor y = base_product(pass, x, counts, Direction::forward);
  if (lora_) lora_->forward(pass, x, counts, y);
  pass.probe_forward(name_, "product", y);
  return y;
}

at::Tensor ExpertLinear::backward(const StagePass& pass, const at::Tensor& x, std::span<const int64_t> counts,
                                  const at::Tensor& dy) const {
  at::Tensor dx = base_product(pass, dy, counts, Direction::backward);
  if (lora_) lora_->backward(pass, x, counts, dy, dx);
  if (trained_) add_expert_gradients(pass, *trained_, x, counts, dy, 1);
  pass.probe_backward(name_, "product", dx);
  return dx;
}

}  // namespace upcast
