#include "src/adapter/lora.h"

#include <cmath>

#include "kernels/random.h"
#include "src/support/hash.h"

namespace upcast {
namespace {

struct LoraRecord {
  at::Tensor thin;  // the low-rank activations: [tokens, sum of the members' ranks]
};

// Adds the group's LoRAs to `linear`. The result must outlive that use, because
// `linear.loras` points into it.
std::vector<kernels::LowRank> attach(const LoraGroup& group, const Pass& pass, kernels::Linear& linear) {
  std::vector<kernels::LowRank> loras;
  loras.reserve(group.members.size());
  for (const LoraFactors& member : group.members) loras.push_back(member.operands(pass));
  linear.loras = loras;
  linear.dropout = pass.dropout_key && !loras.empty() ? group.dropout : 0;
  linear.pads_rows = pass.pads_rows;
  linear.token_keys = pass.rows.keys;
  return loras;
}

}  // namespace

at::Tensor LoraFactors::delta() const {
  return b->fp32().mm(a->fp32()).mul_(scale);
}

at::Tensor LoraFactors::delta(int64_t expert, at::Device device) const {
  return b->whole[expert].to(device, at::kFloat).mm(a->whole[expert].to(device, at::kFloat)).mul_(scale);
}

kernels::LowRank LoraFactors::operands(const Pass& pass) const {
  return {.a = a->as(pass.dtype()),
          .b = b->as(pass.dtype()),
          .scale = scale,
          .column = column,
          .dropout_key = kernels::random_bits(pass.dropout_key.value_or(0), dropout_key),
          .d_a = a->gradient,
          .d_b = b->gradient};
}

kernels::LinearResult LoraGroup::forward(const Pass& pass, const at::Tensor& x, kernels::Linear base) const {
  const auto loras = attach(*this, pass, base);
  kernels::LinearResult result = pass.kernels->linear_forward(*pass.context, x, base);
  for (const LoraFactors& member : members) {
    if (member.bias)
      result.out.narrow(1, member.column, member.bias->shape[0]).add_(member.bias->value, member.scale);
  }
  pass.save(LoraRecord{result.thin});
  return result;
}

at::Tensor LoraGroup::backward(const Pass& pass, const at::Tensor& x, const at::Tensor& dy,
                               kernels::Linear base) const {
  for (const LoraFactors& member : members) {
    if (!member.bias) continue;
    member.bias->gradient.add_(dy.narrow(1, member.column, member.bias->shape[0]).sum(0, false, at::kFloat),
                               member.scale);
  }
  const auto loras = attach(*this, pass, base);
  return pass.kernels->linear_backward(*pass.context, dy, x, pass.restore<LoraRecord>().thin, base);
}

Footprint LoraGroup::footprint(const Pass& pass) const {
  int64_t ranks = 0;
  for (const LoraFactors& member : members) ranks += member.rank();
  return {.kept = pass.bytes(ranks)};
}

uint64_t dropout_key_of(const std::string& module) {
  return Hasher().add(module).digest();
}

float lora_scale(const AdapterSet& adapter, const std::string& module) {
  const auto rank = static_cast<double>(adapter.targets.rank(module));
  return static_cast<float>(adapter.targets.alpha(module) /
                            (adapter.config.use_rslora ? std::sqrt(rank) : rank));
}

Initialiser lora_a_initialiser(const AdapterSet& adapter, int64_t rank) {
  if (adapter.config.init_lora_weights != LoraInit::gaussian) return uniform_by_fan_in;
  return normal_with(1 / static_cast<double>(rank));
}

LoraGroup add_lora(AdapterSet& adapter, std::span<const PlacedLinear> modules) {
  LoraGroup group{.dropout = static_cast<float>(adapter.config.lora_dropout)};
  // The A matrices come first, so that they are adjacent and can be multiplied as one.
  int64_t ranks = 0;
  for (const auto& [shape, column] : modules) {
    const int64_t rank = adapter.targets.rank(shape.target);
    const Parameter& a = adapter.parameters.add({.name = shape.module + ".lora_A.weight",
                                                 .shape = {rank, shape.in},
                                                 .initialise = lora_a_initialiser(adapter, rank)});
    group.members.push_back({.a = &a,
                             .scale = lora_scale(adapter, shape.target),
                             .column = column,
                             .dropout_key = dropout_key_of(shape.module)});
    ranks += rank;
  }
  if (adapter.plain_lora()) adapter.widest_rank = std::max(adapter.widest_rank, ranks);

  for (size_t i = 0; i < modules.size(); ++i) {
    const LinearShape& shape = modules[i].first;
    LoraFactors& member = group.members[i];
    member.b = &adapter.parameters.add(
        {.name = shape.module + ".lora_B.weight", .shape = {shape.out, member.rank()}});
    if (adapter.config.lora_bias) {
      member.bias = &adapter.parameters.add(
          {.name = shape.module + ".lora_B.bias", .shape = {shape.out}, .decays = false});
    }
    adapter.loras.push_back({shape.target, member.a, member.b, member.bias, shape.weight});
  }
  return group;
}

LoraFactors add_expert_lora(AdapterSet& adapter, const LinearShape& shape, int64_t experts, bool transposed) {
  const int64_t rank = adapter.targets.rank(shape.target);
  adapter.widest_rank = std::max(adapter.widest_rank, rank);
  const LoraFactors factors{.a = &adapter.parameters.add({.name = shape.module + ".lora_A.weight",
                                                          .shape = {experts, rank, shape.in},
                                                          .initialise = lora_a_initialiser(adapter, rank),
                                                          .layout = FileLayout::expert_a,
                                                          .of_transposed = transposed}),
                            .b = &adapter.parameters.add({.name = shape.module + ".lora_B.weight",
                                                          .shape = {experts, shape.out, rank},
                                                          .layout = FileLayout::expert_b,
                                                          .of_transposed = transposed}),
                            .scale = lora_scale(adapter, shape.target)};
  adapter.loras.push_back({shape.target, factors.a, factors.b});
  return factors;
}

}  // namespace upcast
