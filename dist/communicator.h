// Collectives on tensors: NCCL for GPUs, MPI for CPUs.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "dist/job.h"

namespace upcast::dist {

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
  // Blocks the host until the device has done all queued work. A collective that fails ends the job.
  virtual void synchronize() = 0;
};

// Collective over the job. Each run of `group_size` consecutive ranks forms one communicator, so
// `group_size` divides the job's size. All communicators of a rank run their collectives in the order of the
// calls. Destroying one, or a Pending, never blocks.
//
// With UPCAST_RECORD_COLLECTIVES=FOLDER, each rank lists its calls in FOLDER/rank-R.txt.
std::unique_ptr<Communicator> make_communicator(Job& job, at::Device device, int group_size);

}  // namespace upcast::dist
