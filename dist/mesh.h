// The job's ranks as a grid with named axes. A group is the ranks that differ only along one axis.
//
//                 shard ->
//     replica     0 1 2 3      Eight ranks, in shard groups of four. Rank 6 has the shard group
//        v        4 5 6 7      {4, 5, 6, 7}, and the replica group {2, 6}.
//
// The expert axes cut the same ranks a second time, into groups of their own size.
#pragma once

#include <map>
#include <memory>

#include "dist/communicator.h"
#include "dist/placement.h"

namespace upcast::dist {

enum class Axis {
  shard,           // ranks that hold one copy of the base between them. Innermost, so that they share a host
  replica,         // ranks that hold the same shard
  expert,          // ranks that divide each layer's experts among them. Innermost too
  expert_replica,  // ranks that hold the same experts
};

// The arithmetic alone, which needs no job.
class MeshShape {
 public:
  // Throws std::invalid_argument unless both sizes divide `ranks`.
  MeshShape(int ranks, int shard_size, int expert_size = 1);

  int ranks() const { return ranks_; }
  int size(Axis axis) const { return axes_.at(axis).size; }
  // The group that `rank` is in, in ascending order.
  RankList group(Axis axis, int rank) const;
  Share share(Axis axis, int rank) const;  // its place there

 private:
  struct Extent {
    int size;
    int stride;  // between neighbouring members' ranks
  };

  // Cuts the ranks into runs of `inner_size` along `inner`, with `outer` across the runs. Axes are
  // independent of each other, so another pair may cut the same ranks differently.
  void factorise(Axis inner, int inner_size, Axis outer);

  int ranks_;
  std::map<Axis, Extent> axes_;
};

// This rank's communicators along the axes. `job` and `world` must outlive it.
class Mesh {
 public:
  // Not collective. `shape` has as many ranks as the job.
  Mesh(Job& job, at::Device device, Communicator& world, MeshShape shape);

  const MeshShape& shape() const { return shape_; }
  Communicator& world() { return world_; }
  // The first call for an axis makes its communicator, and is collective over the job. A group of all ranks
  // is `world` itself.
  Communicator& group(Axis axis);

 private:
  Job& job_;
  at::Device device_;
  Communicator& world_;
  MeshShape shape_;
  std::map<Axis, std::unique_ptr<Communicator>> groups_;
};

}  // namespace upcast::dist
