#include "src/base/frozen_base.h"

#include "src/base/weight_reader.h"

namespace upcast {

FrozenBase::FrozenBase(const BaseLayout& layout, dist::Communicator& group, at::Device device)
    : layout_(&layout),
      buffers_(group, device, layout.unit_sizes(),
               [&layout, reader = WeightReader(layout.source())](int unit, int64_t offset,
                                                                 std::span<std::byte> out) mutable {
                 reader.read_unit(layout, unit, offset, out);
               }) {}

}  // namespace upcast
