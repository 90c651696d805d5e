// The job that dist_test runs in: on the CPU over MPI, or with UPCAST_TEST_DEVICE=cuda over NCCL. Checks use
// EXPECT, because a rank that left a test early would leave the others waiting.
#pragma once

#include <vector>

#include "dist/mesh.h"

namespace upcast::dist {

// Set by main().
inline Job* job = nullptr;
inline at::Device device = at::kCPU;

// This rank's group along both axes of every mesh that the job can form, and the world in reverse.
inline std::vector<RankList> groups() {
  std::vector<RankList> all;
  for (int size = 1; size <= job->size(); ++size) {
    if (job->size() % size != 0) continue;
    const MeshShape shape(job->size(), size);
    all.push_back(shape.group(Axis::shard, job->rank()));
    if (size > 1 && size < job->size()) all.push_back(shape.group(Axis::replica, job->rank()));
  }
  if (job->size() > 1) all.push_back(RankList(all.back().rbegin(), all.back().rend()));
  return all;
}

}  // namespace upcast::dist
