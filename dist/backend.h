// What the job shares with the communicators' backends. Not for use outside dist/.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "dist/communicator.h"
#include "dist/watchdog.h"

namespace upcast::dist {

// Runs the collectives of all communicators of one kind, in one order. It belongs to the job and not to a
// communicator, so that unwinding from an error has nothing to wait for.
class Transport {
 public:
  virtual ~Transport() = default;
  // Collective. Completes what is under way, and frees everything.
  virtual void close() = 0;
};

struct Job::State {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  RankList local_ranks;  // empty in a job of one rank
  std::string host;
  bool uses_mpi = false;

  Vitals vitals;
  std::unique_ptr<Watchdog> watchdog;  // absent in a job of one rank
  std::unique_ptr<Transport> mpi_transport;
  std::unique_ptr<Transport> nccl_transport;
};

struct Group {
  RankList members;
  int rank;  // this rank's index in `members`

  int size() const { return static_cast<int>(members.size()); }
};

// Each member's bytes of an all-to-all's tensor, which may be on any device.
std::vector<std::span<std::byte>> split_rows(const at::Tensor& tensor, RowCounts rows);

// These trust their arguments, and so do the communicators that they return: make_communicator checks them.
std::unique_ptr<Communicator> make_mpi_communicator(Job& job, const Group& group);
std::unique_ptr<Communicator> make_nccl_communicator(Job& job, at::Device device, const Group& group);

}  // namespace upcast::dist
