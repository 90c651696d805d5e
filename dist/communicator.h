// Collectives on tensors: NCCL for GPUs, MPI for CPUs.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

#include "dist/job.h"

namespace upcast::dist {

// The job's ranks that form a group. A member's rank in the group is its index here.
using RankList = std::vector<int>;

// A number of rows for each member of a group.
using RowCounts = std::span<const int64_t>;

// A collective under way. Its tensors must be left alone until wait().
class Pending {
 public:
  virtual ~Pending() = default;
  // Orders later work after the collective. On a GPU the current stream waits, and the host does not.
  virtual void wait() = 0;
};

// Every member makes the same calls in the same order, from one thread. A collective starts after the work
// queued before it, and overlaps with what follows. Tensors are contiguous and on the communicator's device.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Fills `all` with every member's `mine`, in rank order. Any dtype; `mine` may be its own place in `all`.
  [[nodiscard]] virtual std::unique_ptr<Pending> all_gather(const at::Tensor& all,
                                                            const at::Tensor& mine) = 0;
  // Sums fp32 `values` in place. Every member gets the same bits.
  [[nodiscard]] virtual std::unique_ptr<Pending> all_reduce(const at::Tensor& values) = 0;
  // Sends member m the next outgoing_rows[m] rows of `outgoing`, and fills the next incoming_rows[m] rows of
  // `incoming` from it, for each m in turn. The tensors are [rows, ...] with one dtype and row shape, and do
  // not overlap. Any count may be 0, but a sender and its receiver must give the same: MPI ends the job
  // otherwise, and NCCL does not check. The counts are read before this returns.
  [[nodiscard]] virtual std::unique_ptr<Pending> all_to_all(const at::Tensor& incoming,
                                                            RowCounts incoming_rows,
                                                            const at::Tensor& outgoing,
                                                            RowCounts outgoing_rows) = 0;
  // Blocks the host until the device has done all queued work. A collective that fails ends the job.
  virtual void synchronize() = 0;
};

// Collective over the job. Each rank passes the group that it is in, and all members of a group pass the same
// list. All communicators of a rank run their collectives in the order of the calls. Destroying one, or a
// Pending, never blocks.
//
// With UPCAST_RECORD_COLLECTIVES=FOLDER, each rank lists its calls in FOLDER/rank-R.txt.
std::unique_ptr<Communicator> make_communicator(Job& job, at::Device device, const RankList& members);

// The same, for the group of all ranks.
std::unique_ptr<Communicator> make_world(Job& job, at::Device device);

}  // namespace upcast::dist
