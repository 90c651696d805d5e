// Which rank of a group holds what. Pure arithmetic, shared by the allocators and the memory plan.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace upcast::dist {

// One rank's part of a byte buffer that is split evenly.
struct Shard {
  int64_t offset = 0;
  int64_t bytes = 0;   // less than `stride`, or 0, at the end of the buffer
  int64_t stride = 0;  // what every rank holds and sends: a multiple of 64
};
Shard shard_of(int64_t buffer_bytes, int rank, int ranks);

// Of a unit of frozen weights.
enum class UnitPlacement {
  gathered,  // each rank holds a shard, and the unit is all-gathered when it is used
  resident,  // the rank holds it whole, and never sends it
};

struct PlacedUnit {
  int64_t bytes = 0;
  UnitPlacement placement = UnitPlacement::gathered;
};

// For a shard group of `ranks`: every unit is gathered, or resident if the group is one rank.
std::vector<PlacedUnit> place_units(std::span<const int64_t> sizes, int ranks);

// What `rank` holds of a unit between uses.
Shard held_part(const PlacedUnit& unit, int rank, int ranks);

// Of trainable state, such as the optimizer's moments.
enum class StatePlacement {
  replicated,  // every rank holds all of it
  owned,       // each range of it is held by one rank of the group
};

// Owned if that is asked for and there are ranks to divide it among.
StatePlacement place_state(bool sharded, int ranks);

// Of a flat buffer's values.
struct Range {
  int64_t first = 0;
  int64_t size = 0;

  int64_t end() const { return first + size; }
  bool contains(int64_t index) const { return index >= first && index < end(); }
  // The overlap. If there is none, an empty range at the nearer end of `other`.
  Range within(const Range& other) const;
};

// What `rank` holds of `count` values. Owned ranges follow each other in rank order, and are
// equally long if `ranks` divides `count`.
Range held_range(StatePlacement placement, int64_t count, int rank, int ranks);

// A rank's place in a group that divides things, such as a layer's experts, into consecutive runs.
struct Share {
  int rank = 0;
  int size = 1;

  // The runs differ by one at most, and the last rank's is among the longest.
  Range of(int64_t count) const { return held_range(StatePlacement::owned, count, rank, size); }
  static Share fullest(int size) { return {size - 1, size}; }
};

}  // namespace upcast::dist
