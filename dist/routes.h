// Who sends to whom, so that no rank has to deal with all the others.
#pragma once

#include <vector>

namespace upcast::dist {

// A tree with rank 0 at its root, in which a parent's rank is below its children's.
struct RankTree {
  int size;
  int fan_out;

  int parent(int rank) const { return rank == 0 ? -1 : (rank - 1) / fan_out; }
  std::vector<int> children(int rank) const;
};

// One message each way in an all-gather. Members' parts are counted from a member on, round the group.
struct Hop {
  int to;    // gets `parts` parts, from this member's own on
  int from;  // gives as many, from its own on
  int parts;
};

// Bruck's all-gather: each round multiplies the parts that a member has by four, and no part reaches it
// twice. A round's hops run at once. Up to four members need one round, and 256 need four.
std::vector<std::vector<Hop>> all_gather_rounds(int member, int size);

}  // namespace upcast::dist
