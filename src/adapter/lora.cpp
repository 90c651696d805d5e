#include "src/adapter/lora.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "src/support/hash.h"

namespace upcast {
namespace {

// `first` is the first member's A, or its gradient.
at::Tensor stacked(const at::Tensor& first, const std::vector<LoraFactors>& members) {
  int64_t rank = 0;
  for (const LoraFactors& member : members) rank += member.rank();
  return first.as_strided({rank, first.size(1)}, first.strides());
}

}  // namespace

at::Tensor LoraFactors::delta() const {
  return b->fp32().mm(a->fp32()).mul_(scale);
}

void LoraGroup::forward(const Pass& pass, const at::Tensor& x, const at::Tensor& y, bool accumulate) const {
  const at::Tensor a = stacked(members.front().a->as(x.scalar_type()), members);
  const at::Tensor thin = pass.product(pass.dropout(x, dropout_key, dropout), a.t());
  int64_t first = 0;
  for (const LoraFactors& member : members) {
    const at::Tensor out = y.narrow(1, member.column, member.b->shape[0]);
    pass.kernels->dense_product(out, thin.narrow(1, first, member.rank()), member.b->as(x.scalar_type()).t(),
                                member.scale, accumulate);
    if (member.bias) out.add_(member.bias->value, member.scale);
    first += member.rank();
  }
  pass.save({thin});
}

void LoraGroup::backward(const Pass& pass, const at::Tensor& x, const at::Tensor& dy,
                         const at::Tensor& dx) const {
  const at::Tensor thin = pass.restore()[0];
  const at::Tensor d_thin = at::empty(thin.sizes(), thin.options());
  int64_t first = 0;
  for (const LoraFactors& member : members) {
    const at::Tensor d_out = dy.narrow(1, member.column, member.b->shape[0]);
    pass.kernels->dense_product(d_thin.narrow(1, first, member.rank()), d_out, member.b->as(x.scalar_type()),
                                member.scale, /*accumulate=*/false);
    pass.add_product(member.b->gradient, d_out.t(), thin.narrow(1, first, member.rank()), member.scale);
    if (member.bias) member.bias->gradient.add_(d_out.sum(0, false, at::kFloat), member.scale);
    first += member.rank();
  }

  const at::Tensor dropped = pass.dropout(x, dropout_key, dropout);
  pass.add_product(stacked(members.front().a->gradient, members), d_thin.t(), dropped);
  const at::Tensor a = stacked(members.front().a->as(x.scalar_type()), members);
  if (dropped.is_same(x)) {
    pass.add_product(dx, d_thin, a);
  } else {
    dx.add_(pass.dropout(pass.product(d_thin, a), dropout_key, dropout));
  }
}

float lora_scale(const Adapter& adapter, const std::string& module) {
  const auto rank = static_cast<double>(adapter.targets.rank(module));
  return static_cast<float>(adapter.targets.alpha(module) /
                            (adapter.config.use_rslora ? std::sqrt(rank) : rank));
}

Initialiser lora_a_initialiser(const Adapter& adapter, int64_t rank) {
  if (adapter.config.init_lora_weights == LoraInit::uniform) return uniform_by_fan_in;
  return normal_with(1 / static_cast<double>(rank));
}

std::vector<LoraGroup> add_lora(Adapter& adapter, std::span<const PlacedLinear> modules) {
  const auto dropout = static_cast<float>(adapter.config.lora_dropout);
  std::vector<LoraGroup> groups;
  bool adjoins = false;
  for (const auto& [shape, column] : modules) {
    const int64_t rank = adapter.targets.rank(shape.target);
    const Parameter& a = adapter.parameters.add({.name = shape.module + ".lora_A.weight",
                                                 .shape = {rank, shape.in},
                                                 .initialise = lora_a_initialiser(adapter, rank)});
    if (!adjoins) groups.push_back({.dropout = dropout, .dropout_key = Hasher().add(shape.module).digest()});
    groups.back().members.push_back({.a = &a, .scale = lora_scale(adapter, shape.target), .column = column});
    adjoins = dropout == 0 && a.size() == a.padded_size();
  }

  auto module = modules.begin();
  for (LoraGroup& group : groups) {
    for (LoraFactors& member : group.members) {
      const LinearShape& shape = (module++)->first;
      member.b = &adapter.parameters.add(
          {.name = shape.module + ".lora_B.weight", .shape = {shape.out, member.rank()}});
      if (adapter.config.lora_bias) {
        member.bias = &adapter.parameters.add(
            {.name = shape.module + ".lora_B.bias", .shape = {shape.out}, .decays = false});
      }
    }
  }
  return groups;
}

}  // namespace upcast
