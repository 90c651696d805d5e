// report.to. For each tracker, rank 0 starts one sender: a Python process (upcast.tracking) that follows the
// files of the job's runs. Training never hears from it. Nothing here is collective.
#pragma once

#include <map>
#include <memory>

#include "src/data/python_process.h"
#include "src/run/record.h"
#include "src/run/standing.h"

namespace upcast {

class Trackers {
 public:
  // `sweep` names the group that the runs form, or is empty.
  Trackers(dist::Job& job, std::string sweep) : job_(job), sweep_(std::move(sweep)) {}
  Trackers(const Trackers&) = delete;
  Trackers& operator=(const Trackers&) = delete;
  // Gives the senders a short time to finish.
  ~Trackers();

 private:
  friend class TrackedRun;
  void tell(Tracker tracker, const Json& message);
  void close();

  dist::Job& job_;
  std::string sweep_;
  std::map<Tracker, std::unique_ptr<PythonProcess>> senders_;  // null for one that could not start
  bool has_trained_ = false;
};

struct TrackedStart {
  int64_t resumed_at = -1;      // -1 without a checkpoint
  bool is_new_history = false;  // what the folder's earlier launches sent does not lead up to this one
  bool is_idle = false;
};

// One launch of a run, from the time when its folder has been rolled back to where it starts.
class TrackedRun {
 public:
  TrackedRun(Trackers& trackers, const Config& config, const RunRecord& record, TrackedStart start);
  TrackedRun(const TrackedRun&) = delete;
  TrackedRun& operator=(const TrackedRun&) = delete;
  ~TrackedRun();  // without end(), the run has failed

  void end(RunState state);

 private:
  Trackers& trackers_;
  std::vector<Tracker> to_;
  std::string output_;
};

}  // namespace upcast
