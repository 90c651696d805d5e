// upcast train: one run, or a sweep.
#include "src/cli/shared_config.h"
#include "src/run/ending.h"
#include "src/run/launch.h"
#include "src/run/sweep.h"

namespace upcast {
namespace {

void train_alone(Launch& launch, const Candidate& run) {
  const Platform& platform = launch.platform();
  launch.announce();
  const TrainingPlan plan = plan_training(run.hardware, run.config, launch.model(), run.workload);
  launch.begin(/*sibling=*/nullptr);

  Walker walker(platform, launch.model(), plan.memory);
  Engine engine(walker);
  std::optional<Trace> trace;
  if (run.config.train.trace) trace.emplace(platform.job, *platform.world);
  launch.train(engine, plan, trace ? &*trace : nullptr);
}

}  // namespace

int train_command(dist::Job& job, const Arguments& arguments) {
  Config given = shared_config(job, arguments);
  if (!given.members.empty()) return train_sweep(job, given);
  fit_expert_size(given, job.size(), given.set_at.contains("parallel.expert_size"));

  Trackers trackers(job, /*sweep=*/"");
  Launch launch(job, given, trackers);
  const Platform platform(job, launch.config());
  KnownBases known;
  launch.open(platform, known);
  const Candidate run = launch.candidate();
  if (!launch.is_idle()) launch.check_memory();
  launch.load(expert_size_for(run));
  if (!launch.is_idle()) train_alone(launch, run);
  const Outcome& outcome = launch.finish();
  if (outcome.has_diverged()) throw diverged_error(outcome.progress);
  return outcome.ending == Ending::interrupted ? kExitRunAgain : kExitFinished;
}

}  // namespace upcast
