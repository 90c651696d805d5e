// The processes of one launch: who they are, small exchanges between their hosts, and how they end together.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace upcast::dist {

// Owns MPI; there is one per process, used from the main thread. Without a launcher it is a job of one rank.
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

  // Collective. They wait for as long as the other ranks are alive, however long rank 0 downloads or saves.
  void barrier();
  std::string broadcast(std::string_view from_rank_zero);
  std::vector<std::string> all_gather(std::string_view mine);

  // How long a rank may be silent before the job is ended.
  void set_timeout(std::chrono::milliseconds timeout);
  // What this rank is doing, for the message if it fails or falls silent. Cheap enough to call per stage.
  void set_activity(std::string_view activity);

  // Ends every rank with `status`. If several ranks fail at once, one message is printed.
  [[noreturn]] void fail(int status, std::string_view message);
  // Collective: the orderly end.
  void finish();

  struct State;  // for the backends
  State& state() const { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

}  // namespace upcast::dist
