#include "src/model/layers/expert_linear.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <fmt/format.h>

namespace upcast {
namespace {

std::vector<WeightRequest> requests_of(const BaseSource& source, const ExpertsSpec& spec,
                                       const std::string& leaf, const std::vector<std::string>& separate,
                                       int64_t out, int64_t in) {
  const std::string fused = spec.in_files(source, "experts." + leaf);
  std::vector<WeightRequest> requests;
  for (int64_t expert = 0; expert < spec.count; ++expert) {
    const WeightRequest::Routed routed{expert, spec.count};
    if (spec.transposed || source.contains(fused)) {
      requests.push_back({.name = fused,
                          .shape = {spec.count, spec.transposed ? in : out, spec.transposed ? out : in},
                          .role = WeightRole::projection,
                          .transposed = spec.transposed,
                          .expert = expert,
                          .routed = routed});
      continue;
    }
    for (const std::string& part : separate) {
      requests.push_back({.name = spec.in_files(source, fmt::format("experts.{}.{}.weight", expert, part)),
                          .shape = {out / std::ssize(separate), in},
                          .role = WeightRole::projection,
                          .routed = routed});
    }
  }
  return requests;
}

// [experts, out, in], from the base.
Initialiser copy_of(const BaseLayout& base, const std::vector<WeightRequest>& requests) {
  return [&base, requests](const at::Tensor& values, const at::Generator&) {
    const at::Tensor by_request = values.view({std::ssize(requests), -1, values.size(2)});
    for (int64_t i = 0; const WeightRequest& request : requests)
      by_request[i++].copy_(request.transposed ? base.read(request).t() : base.read(request));
  };
}

}  // namespace

ExpertLinear::ExpertLinear(Builder& builder, const ExpertsSpec& spec, Kind kind, int64_t outer)
    : count_(spec.count), transposed_(spec.transposed) {
  const bool up = kind == Kind::up;
  const std::string module = spec.module + ".experts";
  const std::string leaf = !up ? "down_proj" : spec.gated ? "gate_up_proj" : "up_proj";
  name_ = module + "." + leaf;
  std::vector separate{up ? spec.file_up : spec.file_down};
  if (up && spec.gated) separate.insert(separate.begin(), spec.file_gate);
  const int64_t out = up ? std::ssize(separate) * spec.width : outer;
  const int64_t in = up ? outer : spec.width;
  const std::vector<WeightRequest> requests =
      requests_of(builder.layout.source(), spec, leaf, separate, out, in);
  const int64_t parts = std::ssize(requests) / spec.count;

  bool fuses = false;
  for (AdapterSet& set : builder.sets) {
    if (set.targets.saves(module)) {
      copies_.put(set, &set.parameters.add({.name = name_,
                                            .shape = {spec.count, out, in},
                                            .initialise = copy_of(builder.layout, requests),
                                            .layout = transposed_ ? FileLayout::expert_transposed
                                                                  : FileLayout::expert_weights}));
    }
    if (!set.targets.adapts_parameter(name_)) continue;
    // PEFT wraps the module once per targeted parameter, so the first one's keys lie one wrapper further in.
    const bool inner = up && set.targets.adapts_parameter(module + ".down_proj");
    lora_.put(set, {{add_expert_lora(set, {module + (inner ? ".base_layer" : ""), name_, in, out}, spec.count,
                                     transposed_)}});
    fuses |= copies_[set] == nullptr;
  }

  for (const WeightRequest& request : requests) {
    weights_.push_back(builder.add(request, copies_));
    if (fuses && weights_.size() % parts == 0) builder.layout.fuse(std::span(weights_).last(parts));
  }
  if (spec.bias) bias_ = builder.parameter(name_ + "_bias", {spec.count, out});
  for (AdapterSet& set : builder.sets) add_edits(set, parts);
}

// `parts` is the number of stored matrices of each expert.
void ExpertLinear::add_edits(AdapterSet& set, int64_t parts) const {
  for (int64_t i = 0; i < std::ssize(weights_); ++i) {
    const WeightId id = weights_[i];
    const auto its_rows = [=, transposed = transposed_](const at::Tensor& matrix) {
      return transposed ? matrix.t().contiguous() : matrix.chunk(parts)[i % parts];
    };
    if (const Parameter* copy = copies_[set]) {
      set.edits.emplace_back([=] {
        return WeightEdit{.weight = id,
                          .delta = [=](const at::Tensor&) { return its_rows(copy->whole[i / parts]); },
                          .replaces = true};
      });
    } else if (!lora_[set].members.empty()) {
      set.edits.emplace_back([=, lora = lora_[set].members.front()] {
        return WeightEdit{.weight = id, .delta = [=](const at::Tensor& base) {
                            return its_rows(lora.delta(i / parts, base.device()));
                          }};
      });
    }
  }
}

std::span<const WeightId> ExpertLinear::own_weights(const StagePass& pass) const {
  const dist::Range own = pass.own_experts(count_);
  const size_t parts = weights_.size() / count_;
  return std::span(weights_).subspan(own.first * parts, own.size * parts);
}

at::Tensor ExpertLinear::own_rows(const StagePass& pass, const at::Tensor& of_all) const {
  const dist::Range own = pass.own_experts(count_);
  return of_all.narrow(0, own.first, own.size);
}

// No library has a grouped fp8 product that takes block scales, so experts compute in bf16 instead.
kernels::Linear ExpertLinear::base_of(const StagePass& pass, const at::Tensor& ends,
                                      std::vector<kernels::Matrix>& weights) const {
  weights.reserve(weights_.size());
  const Parameter* copy = pass.own(copies_);
  if (copy) {
    for (const at::Tensor& matrix : copy->working.unbind(0))
      weights.push_back(kernels::Matrix::dense(matrix));
  } else {
    for (const WeightId id : own_weights(pass)) weights.push_back(pass.weights->matrix(id));
  }
  return {.parts = weights,
          .compute = pass.without_fp8().compute,
          .bias = bias_ ? own_rows(pass, pass.vector(bias_)).to(pass.dtype()) : at::Tensor(),
          .ends = ends,
          .d_weights = copy ? copy->gradient : at::Tensor()};
}

// Those of the experts that have tokens.
void ExpertLinear::probe_weights(const StagePass& pass, const at::Tensor& ends) const {
  const at::Tensor on_host = ends.cpu();
  const auto* end_of = on_host.const_data_ptr<int32_t>();
  const std::span<const WeightId> own = own_weights(pass);
  const size_t parts = own.size() / ends.numel();
  for (size_t i = 0; i < own.size(); ++i) {
    const size_t expert = i / parts;
    if (end_of[expert] == (expert == 0 ? 0 : end_of[expert - 1])) continue;
    pass.probe_weight(fmt::format("{}, expert {}", name_, pass.own_experts(count_).first + expert),
                      {own[i], copies_});
  }
}

at::Tensor ExpertLinear::forward(const StagePass& pass, const at::Tensor& x, const at::Tensor& ends) const {
  if (pass.probe) probe_weights(pass, ends);
  pass.probe_weight(name_ + "_bias", bias_);
  std::vector<kernels::Matrix> weights;
  at::Tensor y = pass.own(lora_).forward(pass, x, base_of(pass, ends, weights)).out;
  pass.probe_forward(name_, "product", y);
  return y;
}

at::Tensor ExpertLinear::backward(const StagePass& pass, const at::Tensor& x, const at::Tensor& ends,
                                  const at::Tensor& dy) const {
  if (const Parameter* bias = pass.trained(bias_)) {
    const at::Tensor rows = at::arange(dy.size(0), ends.options());
    own_rows(pass, bias->gradient)
        .index_add_(0, at::searchsorted(ends, rows, /*out_int32=*/false, /*right=*/true), dy.to(at::kFloat));
  }
  std::vector<kernels::Matrix> weights;
  at::Tensor dx = pass.own(lora_).backward(pass, x, dy, base_of(pass, ends, weights));
  pass.probe_backward(name_, "product", dx);
  return dx;
}

}  // namespace upcast
