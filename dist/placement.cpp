#include "dist/placement.h"

#include <algorithm>

#include "kernels/arithmetic.h"

namespace upcast::dist {

Shard shard_of(int64_t buffer_bytes, int rank, int ranks) {
  constexpr int64_t kAlignment = 64;
  const int64_t row = kAlignment * ranks;
  const int64_t stride = kernels::divide_up(buffer_bytes, row) * kAlignment;
  const int64_t offset = std::min(stride * rank, buffer_bytes);
  return {offset, std::min(stride, buffer_bytes - offset), stride};
}

std::vector<PlacedUnit> place_units(std::span<const int64_t> sizes, int ranks) {
  std::vector<PlacedUnit> units;
  units.reserve(sizes.size());
  for (const int64_t bytes : sizes)
    units.push_back({bytes, ranks == 1 ? UnitPlacement::resident : UnitPlacement::gathered});
  return units;
}

Shard held_part(const PlacedUnit& unit, int rank, int ranks) {
  return unit.placement == UnitPlacement::resident ? shard_of(unit.bytes, 0, 1)
                                                   : shard_of(unit.bytes, rank, ranks);
}

StatePlacement place_state(bool sharded, int ranks) {
  return sharded && ranks > 1 ? StatePlacement::owned : StatePlacement::replicated;
}

Range Range::within(const Range& other) const {
  const int64_t begin = std::clamp(first, other.first, other.first + other.size);
  const int64_t end = std::clamp(first + size, other.first, other.first + other.size);
  return {begin, end - begin};
}

Range held_range(StatePlacement placement, int64_t count, int rank, int ranks) {
  if (placement == StatePlacement::replicated) return {0, count};
  const int64_t first = count * rank / ranks;
  return {first, count * (rank + 1) / ranks - first};
}

}  // namespace upcast::dist
