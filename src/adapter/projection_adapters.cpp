#include "src/adapter/projection_adapters.h"

namespace upcast {
namespace {

std::unique_ptr<LinearAdapter> add_other_type(AdapterSet& set, const LinearShape& shape) {
  switch (set.config.type) {
    case AdapterType::loha:
      return add_loha(set, shape);
    case AdapterType::lokr:
      return add_lokr(set, shape);
    case AdapterType::oft:
      return add_oft(set, shape);
    case AdapterType::lora:
    case AdapterType::full:
      break;
  }
  return add_dora(set, shape);
}

}  // namespace

const LinearAdapter* ProjectionAdapters::other_at(int64_t column) const {
  const auto found = others.find(column);
  return found == others.end() ? nullptr : found->second.get();
}

std::function<at::Tensor(const at::Tensor&)> ProjectionAdapters::delta(int64_t column) const {
  if (const auto other = others.find(column); other != others.end())
    return [adapter = other->second](const at::Tensor& base) { return adapter->delta(base); };
  for (const LoraFactors& factors : lora.members) {
    if (factors.column == column) return [factors](const at::Tensor&) { return factors.delta(); };
  }
  return {};
}

ProjectionAdapters add_adapters(AdapterSet& set, std::span<const LinearShape> modules) {
  ProjectionAdapters adapters;
  std::vector<PlacedLinear> low_rank;
  int64_t column = 0;
  for (const LinearShape& shape : modules) {
    if (shape.adapted && set.plain_lora()) {
      low_rank.emplace_back(shape, column);
    } else if (shape.adapted) {
      adapters.others[column] = add_other_type(set, shape);
    }
    column += shape.out;
  }
  adapters.lora = add_lora(set, low_rank);
  return adapters;
}

}  // namespace upcast
