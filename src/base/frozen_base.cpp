#include "src/base/frozen_base.h"

#include "src/base/loader.h"

namespace upcast {
namespace {

dist::ShardedBuffers load_parts(const BaseLayout& layout, dist::Communicator& group, at::Device device,
                                const kernels::Kernels& kernels) {
  Loader loader(layout, device, kernels);
  return {group, device, dist::place_units(layout.unit_sizes(), group.size()),
          [&](int unit, int64_t offset, const at::Tensor& out) { loader.load(unit, offset, out); }};
}

}  // namespace

FrozenBase::FrozenBase(BaseLayout layout, dist::Communicator& group, at::Device device,
                       const kernels::Kernels& kernels)
    : layout_(std::move(layout)), buffers_(load_parts(layout_, group, device, kernels)) {}

}  // namespace upcast
