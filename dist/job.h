// The processes of one launch: who they are, small exchanges between their hosts, and how they end together.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace upcast::dist {

// Owns MPI; there is one per process. Without a launcher it is a job of one rank, and MPI is never started.
// Collectives are called from one thread; everything else from any.
class Job {
 public:
  Job();
  ~Job();  // never communicates
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  int rank() const;
  int size() const;
  int local_rank() const;  // among the ranks of this host
  int local_size() const;
  const std::string& host() const;
  std::string description() const;  // "rank R on HOST (ACTIVITY)"

  // Collective. They wait for as long as the other ranks are alive, however long rank 0 downloads or saves.
  void barrier();
  std::string broadcast(std::string_view from_rank_zero);
  std::vector<std::string> all_gather(std::string_view mine);
  // Collective over the whole job, but returns only what the ranks of this host passed.
  std::vector<std::string> all_gather_on_host(std::string_view mine);

  // The job is ended when a rank has been silent for this long, or when no rank has made progress for this
  // long while one waits in a tensor collective. Progress is a collective or a call of set_activity.
  void set_timeout(std::chrono::milliseconds timeout);
  // What this rank is doing, for the message if it fails or falls silent. Cheap enough to call per stage.
  void set_activity(std::string_view activity);

  // While on, the timeout also applies to waits in the host collectives above. For loops in which all ranks
  // do the same work.
  void set_lockstep(bool on);

  // The watchdog finds the rank that is behind by counting collectives. This leaves out `count` that this
  // rank has started, and that ranks of other groups need not make.
  void discount_collectives(int count);

  // While one exists on any rank, the job is not taken for stalled: a download, a wait for a slow disk.
  class LongWork {
   public:
    LongWork(Job& job, std::string_view activity);
    ~LongWork();
    LongWork(const LongWork&) = delete;
    LongWork& operator=(const LongWork&) = delete;

   private:
    Job& job_;
  };

  // Ends every rank with `status`, and prints one message: "error: MESSAGE" if all ranks fail alike, else
  // "error: rank R on HOST (ACTIVITY): MESSAGE" for the first that failed.
  [[noreturn]] void fail(int status, std::string_view message);
  // Collective: the orderly end. It shuts MPI down, and exits the process if `status` is not 0.
  void finish(int status = 0);

  struct State;  // for the backends
  State& state() const { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

}  // namespace upcast::dist
