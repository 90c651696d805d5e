// One run's part in `upcast train`: it starts or resumes, trains, and then writes its adapter and merged
// model if they are still missing. The steps are collective, and are taken in the order below.
#pragma once

#include "src/run/cohort.h"
#include "src/run/owed_outputs.h"
#include "src/run/trackers.h"

namespace upcast {

class Launch {
 public:
  // Takes the output's lease, and finds what to start from.
  Launch(dist::Job& job, const Config& given, Trackers& trackers);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  // The settings so far. open() settles them.
  const Config& config() const { return config_; }

  // Opens the base, reads the data and declares the model. It changes nothing in the run's folder.
  void open(const Platform& platform, KnownBases& known);
  // Whether there is no step to train, no evaluation to repeat and no rollback to make.
  bool is_idle() const { return is_idle_; }
  const Platform& platform() const { return *platform_; }
  const Model& model() const { return *built_.model; }
  Candidate candidate() const;

  // Loads the parameters, and checks that the outputs can be written.
  void load(int expert_size);

  // These four are for a run that is not idle. The first says what will be trained.
  void announce() const;
  void check_memory() const;
  // Marks the run as under way, and saves its base if need be, or links to that of `sibling`, which may be
  // null.
  void begin(const Launch* sibling);
  void train(Engine& engine, const TrainingPlan& plan, Trace* trace);

  // Whether finish() may merge, which loads the base again.
  bool may_merge() const { return config_.merge.after_training; }
  // So that they leave the device to the merges of other runs, and come back for finish().
  void move_parameters_to(at::Device device);
  // Writes the outputs that are owed, the summary and the report. Returns how the run ended.
  const Outcome& finish();

 private:
  Trained trained() const;
  std::vector<const TokenStore*> stores() const;
  void start_tracking();

  dist::Job& job_;
  Trackers& trackers_;
  bool sets_template_;
  OutputLease lease_;
  std::optional<TrackedRun> tracked_;
  RunFolder folder_;
  ChosenAdapter start_;
  Config config_;

  const Platform* platform_ = nullptr;
  std::optional<OpenedBase> base_;
  PreparedData data_;
  std::deque<TokenStore> stores_;
  RunRecord record_;
  BuiltModel built_;
  std::unique_ptr<Objective> objective_;
  std::optional<Training> training_;
  std::optional<Samples> samples_;
  bool is_idle_ = false;
  Outcome outcome_{};
};

}  // namespace upcast
