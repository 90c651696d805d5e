#include "src/base/frozen_base.h"

#include "src/base/loader.h"

namespace upcast {
namespace {

dist::ShardedBuffers load_parts(const BaseLayout& layout, dist::Communicator& group, at::Device device,
                                const kernels::Kernels& kernels) {
  Loader loader(layout, device, kernels);
  return {group, device, layout.placed_units(group.size()),
          [&](int unit, int64_t offset, const at::Tensor& out) { loader.load(unit, offset, out); }};
}

}  // namespace

FrozenBase::FrozenBase(BaseLayout layout, dist::Communicator& group, at::Device device,
                       const kernels::Kernels& kernels)
    : layout_(std::move(layout)), buffers_(load_parts(layout_, group, device, kernels)) {}

UnitView FrozenBase::acquire(int unit, std::optional<int> next) {
  const std::optional<int> resident = layout_.resident_unit(unit);
  return {layout_, unit, buffers_.acquire(unit, next),
          resident ? buffers_.resident(*resident) : at::Tensor()};
}

}  // namespace upcast
