#include "src/adapter/parameters.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "kernels/arithmetic.h"
#include "kernels/optimizer.h"
#include "src/support/hash.h"

namespace upcast {
namespace {

static_assert(Parameters::kAlignment % kernels::kMomentBlock == 0);

dist::Range held_of(const Parameter& parameter, const ParameterPlacement& placement) {
  if (!placement.divides(parameter)) return {0, parameter.size()};
  const dist::Range own = placement.experts.of(parameter.shape[0]);
  const int64_t each = parameter.size() / parameter.shape[0];
  return {own.first * each, own.size * each};
}

}  // namespace

void uniform_by_fan_in(const at::Tensor& values, const at::Generator& random) {
  const double bound = 1 / std::sqrt(values.size(-1));
  values.uniform_(-bound, bound, random);
}

Initialiser normal_with(double deviation) {
  return [deviation](const at::Tensor& values, const at::Generator& random) {
    values.normal_(0, deviation, random);
  };
}

int64_t Parameter::padded_size() const {
  return kernels::round_up(size(), Parameters::kAlignment);
}

int64_t Parameter::padded_held() const {
  return kernels::round_up(held.size, Parameters::kAlignment);
}

const Parameter& Parameters::add(Parameter parameter) {
  parameter.offset = size_;
  size_ += parameter.padded_size();
  return parameters_.emplace_back(std::move(parameter));
}

const Parameter& Parameters::alias(std::string name, const Parameter& of, bool transposed) {
  ParameterAlias alias{{.name = std::move(name), .shape = of.shape, .offset = of.offset}, &of, transposed};
  if (transposed) std::swap(alias.shape[0], alias.shape[1]);
  return aliases_.emplace_back(std::move(alias));
}

int64_t Parameters::count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_) count += parameter.size();
  return count;
}

bool ParameterPlacement::divides(const Parameter& parameter) const {
  return experts.size > 1 && parameter.is_of_experts() && parameter.size() / parameter.shape[0] % block == 0;
}

Parameters::Regions Parameters::regions_under(const ParameterPlacement& placement) const {
  std::array<int64_t, 2> sizes{};
  for (const Parameter& parameter : parameters_)
    sizes.at(placement.divides(parameter)) +=
        kernels::round_up(held_of(parameter, placement).size, kAlignment);
  const int64_t common = kernels::round_up(sizes[kCommon], kAlignment * placement.ranks);
  const int replicas = placement.ranks / placement.experts.size;
  return {{{0, common}, {common, kernels::round_up(sizes[kDivided], kAlignment * replicas)}}};
}

void Parameters::allocate(at::Device device, at::ScalarType dtype, at::ScalarType activation_dtype,
                          const ParameterPlacement& placement) {
  placement_ = placement;
  regions_ = regions_under(placement);
  values_ = at::zeros({regions_.back().end()}, at::TensorOptions(device).dtype(dtype));
  working_ = values_.to(activation_dtype);
  gradients_ = at::zeros(values_.sizes(), values_.options().dtype(at::kFloat));
  make_views();
}

void Parameters::share(const Parameters& other) {
  TORCH_CHECK(std::ranges::equal(parameters_, other.parameters_, {}, &Parameter::name, &Parameter::name) &&
                  size_ == other.size_,
              "only the same parameters can share their buffers");
  placement_ = other.placement_;
  regions_ = other.regions_;
  values_ = other.values_;
  working_ = other.working_;
  gradients_ = other.gradients_;
  make_views();
}

void Parameters::freeze(const Parameters& other) {
  share(other);
  values_ = values_.clone();
  working_ = values_.to(working_.scalar_type());
  gradients_.reset();
  make_views();
}

void Parameters::move_to(at::Device device) {
  if (!values_.defined() || values_.device() == device) return;
  values_ = values_.to(device);
  working_ = values_.to(working_.scalar_type());
  if (gradients_.defined()) gradients_ = gradients_.to(device);
  make_views();
}

void Parameters::make_views() {
  std::array next = {regions_[kCommon].first, regions_[kDivided].first};
  for (Parameter& parameter : parameters_) {
    parameter.is_divided = placement_.divides(parameter);
    parameter.held = held_of(parameter, placement_);
    parameter.place = next.at(parameter.is_divided);
    next.at(parameter.is_divided) += parameter.padded_held();

    const auto part_of = [&](const at::Tensor& flat) {
      if (!flat.defined()) return flat;
      if (!parameter.is_of_experts()) return parameter.held_in(flat).view(parameter.shape);
      const std::vector<int64_t>& shape = parameter.shape;
      const dist::Range own = placement_.experts.of(shape[0]);
      return parameter.held_in(flat)
          .narrow(0, own.first * shape[1] * shape[2] - parameter.held.first, own.size * shape[1] * shape[2])
          .view({own.size, shape[1], shape[2]});
    };
    parameter.value = part_of(values_);
    parameter.working = part_of(working_);
    parameter.gradient = part_of(gradients_);
    parameter.whole = parameter.is_divided ? at::Tensor() : parameter.held_in(values_).view(parameter.shape);
  }
  for (ParameterAlias& alias : aliases_) {
    const auto seen = [&](const at::Tensor& tensor) {
      return alias.transposed && tensor.defined() ? tensor.t() : tensor;
    };
    alias.whole = alias.value = seen(alias.of->value);
    alias.working = seen(alias.of->working);
    alias.gradient = seen(alias.of->gradient);
  }
}

std::array<std::optional<dist::Range>, 2> Parameters::places(int64_t first, int64_t end) const {
  std::array<std::optional<dist::Range>, 2> ranges;
  for (auto parameter = std::ranges::lower_bound(parameters_, first, {}, &Parameter::offset);
       parameter != parameters_.end() && parameter->offset < end; ++parameter) {
    std::optional<dist::Range>& range = ranges.at(parameter->is_divided);
    if (!range) range = {parameter->place, 0};
    range->size += parameter->padded_held();
  }
  return ranges;
}

bool Parameters::has_experts() const {
  return std::ranges::any_of(parameters_, &Parameter::is_of_experts);
}

bool Parameters::is_divided() const {
  return std::ranges::any_of(parameters_, &Parameter::is_divided);
}

void Parameters::refresh_working() const {
  if (!working_.is_same(values_)) working_.copy_(values_);
}

at::Tensor starting_values(const Parameter& parameter, uint64_t seed) {
  at::Tensor values = at::zeros(parameter.shape, at::kFloat);
  if (parameter.initialise) {
    const uint64_t key = Hasher().add(static_cast<int64_t>(seed)).add(parameter.name).digest();
    parameter.initialise(values, at::detail::createCPUGenerator(key));
  }
  return values;
}

}  // namespace upcast
