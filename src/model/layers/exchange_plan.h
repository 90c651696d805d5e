// Who sends how many rows to whom, when a group's tokens go to their experts. Pure arithmetic on the host:
// every rank of the group has the same counts, and so comes to the same waves.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "dist/placement.h"

namespace upcast {

// One all-to-all, as one rank sees it. A run of consecutive ranks send all their rows, and the others none.
struct Wave {
  bool sends = false;
  std::vector<int64_t> outgoing;  // rows, by rank
  std::vector<int64_t> incoming;
  // Rows arrive by sender, and from each by expert. int32 [rows, 1]: each one's place once they are sorted by
  // expert, and then by sender.
  at::Tensor places;
  at::Tensor ends;  // int32 [own experts], as in kernels::Routing

  int64_t rows() const { return places.size(0); }
};

// `ends` is int32 [ranks, experts], with each rank's kernels::Routing::ends. There is one wave or more, and
// in none does a rank receive over ExpertGroup::kHeadroom times `usual_rows`, or times the most that a rank
// sends.
std::vector<Wave> plan_waves(const at::Tensor& ends, dist::Share share, int64_t usual_rows);

}  // namespace upcast
