// The frozen weights in memory. A command loads them once, and lends them to whatever computes on them. Each
// unit is sharded over a group, or resident: see BaseLayout::placed_units.
#pragma once

#include <optional>

#include "dist/sharded_buffers.h"
#include "kernels/kernels.h"
#include "src/base/layout.h"

namespace upcast {

class FrozenBase {
 public:
  // Reads this rank's part of every unit. Not collective. `group` must outlive it.
  FrozenBase(BaseLayout layout, dist::Communicator& group, at::Device device,
             const kernels::Kernels& kernels);

  // Collective. The view is valid until the next call; `next` starts to be gathered meanwhile.
  UnitView acquire(int unit, std::optional<int> next = std::nullopt);

  int64_t gathered_bytes() const { return buffers_.gathered_bytes(); }

 private:
  BaseLayout layout_;
  dist::ShardedBuffers buffers_;
};

}  // namespace upcast
