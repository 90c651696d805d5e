// The bookkeeping of ShardedBuffers without its tensors, and the memory and traffic that follow from it.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "dist/placement.h"

namespace upcast::dist {

// Double buffering: one gather area is lent to the caller while the next unit is prefetched into the other. A
// unit that an area still holds is not gathered again, which saves gathers where forward turns into backward.
class GatherCache {
 public:
  static constexpr int kAreas = 2;

  struct Gather {
    int unit;
    int area;
  };
  struct Step {
    std::optional<int> area;      // where the unit is to be read; unset if it is resident
    std::vector<Gather> gathers;  // to be started, in this order
  };

  explicit GatherCache(std::vector<PlacedUnit> units) : units_(std::move(units)) {}

  const std::vector<PlacedUnit>& units() const { return units_; }
  int64_t gathered_bytes() const { return gathered_bytes_; }  // the sizes of all gathers so far

  // Throws std::out_of_range for a unit that does not exist.
  Step acquire(int unit, std::optional<int> next);
  // Forgets what the area that was lent last holds, and returns that area.
  std::optional<int> evict_lent();

 private:
  bool is_gathered(int unit) const;
  std::optional<int> area_holding(std::optional<int> unit) const;
  int other_area() const { return 1 - lent_.value_or(1); }

  std::vector<PlacedUnit> units_;
  std::array<std::optional<int>, kAreas> holds_;  // or will, once its gather is done
  std::optional<int> lent_;
  int64_t gathered_bytes_ = 0;
};

// The bytes that ShardedBuffers allocates on each rank of a group of `ranks`.
struct HeldBytes {
  int64_t held = 0;   // its shards, and the resident units
  int64_t areas = 0;  // all gather areas. Each fits the largest gathered unit
};
HeldBytes held_bytes(std::span<const PlacedUnit> units, int ranks);

// The bytes gathered by acquiring the units of `order` in turn, each with the following one as its `next`,
// when the areas start empty.
int64_t bytes_to_gather(std::vector<PlacedUnit> units, std::vector<int> order);

}  // namespace upcast::dist
