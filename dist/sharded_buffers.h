// The units of frozen weights as byte buffers on a device: sharded over a group of ranks and all-gathered one
// at a time, or resident.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "dist/communicator.h"
#include "dist/gather_cache.h"

namespace upcast::dist {

// With UPCAST_POISON_BUFFERS=1, a gather area is filled with 0xFF bytes (NaN in every float type) as soon as
// it is released, so that a use after release shows in the results.
class ShardedBuffers {
 public:
  // Fills `out`, which is uint8 on the device, with the bytes of `unit` from `offset` on, in time for later
  // work on the current stream.
  using Reader = std::function<void(int unit, int64_t offset, const at::Tensor& out)>;

  // Reads what this rank holds of every unit, and nothing else. Not collective. The members of `group` agree
  // on each placement and on the sizes of gathered units; a resident unit may differ between them.
  ShardedBuffers(Communicator& group, at::Device device, std::vector<PlacedUnit> units, const Reader& read);

  // Collective. Returns the whole of `unit` as uint8, aligned to 64 bytes and valid until the next call, and
  // starts to gather `next`. GatherCache says when a gather is needed.
  at::Tensor acquire(int unit, std::optional<int> next);
  // Not collective. A unit that is resident, which is valid for as long as this is.
  at::Tensor resident(int unit) const { return parts_.at(unit).narrow(0, 0, cache_.units()[unit].bytes); }

  int64_t allocated_bytes() const;  // what held_bytes() predicts
  int64_t gathered_bytes() const { return cache_.gathered_bytes(); }

 private:
  struct Area {
    at::Tensor bytes;
    std::unique_ptr<Pending> pending;  // the gather that is filling it

    void settle();
  };

  Communicator& group_;
  GatherCache cache_;
  bool poison_;
  std::vector<at::Tensor> parts_;  // by unit
  std::array<Area, GatherCache::kAreas> areas_;
};

}  // namespace upcast::dist
