#include "src/run/sweep.h"

#include <fmt/ranges.h>

#include "dist/together.h"
#include "src/run/compare.h"
#include "src/run/ending.h"
#include "src/run/launch.h"
#include "src/support/fiber.h"
#include "src/support/log.h"
#include "src/train/stop_request.h"

namespace upcast {
namespace {

struct Member {
  std::string name;
  std::unique_ptr<Launch> launch;  // until it has ended
};

class Sweep {
 public:
  Sweep(dist::Job& job, const Config& config);
  void train();
  int end() const;

 private:
  const Platform& platform_for(const Config& member);
  bool is_asked_to_stop() const;
  void train_cohort(Cohort cohort, std::span<Member* const> members);
  void walk_together(Walker& walker, const TrainingPlan& plan, std::span<Member* const> members);
  void pass_on_stop_file(std::span<Member* const> members) const;
  void finish(Member& member);
  void fail(Member& member, ExitStatus status, const char* message);

  dist::Job& job_;
  const Config& config_;
  Trackers trackers_;
  std::deque<Platform> platforms_;  // one for each compute type
  std::map<ComputeChoice, const Platform*> by_choice_;
  std::vector<Member> members_;
  bool is_stopped_ = false;
  std::map<ExitStatus, std::vector<std::string>> failed_;
};

// Every member is opened before any trains, so that a fault in the last one shows at once.
Sweep::Sweep(dist::Job& job, const Config& config)
    : job_(job), config_(config), trackers_(job, config.output.filename()) {
  if (read_run_folder(job, config.output).has_started) {
    throw InputError(
        "output: {} holds a run, and a sweep's runs are folders inside its output. Choose another",
        config.output.string());
  }
  KnownBases known;
  for (const Config& given : config.members) {
    Member& member = members_.emplace_back(member_name(given));
    as_member(member.name, [&] {
      member.launch = std::make_unique<Launch>(job, given, trackers_);
      member.launch->open(platform_for(member.launch->config()), known);
    });
  }
}

// Two choices, such as `auto` and bf16, may mean the same.
const Platform& Sweep::platform_for(const Config& member) {
  const Platform*& platform = by_choice_[member.precision.compute];
  if (platform != nullptr) return *platform;
  const kernels::Compute compute = platforms_.emplace_back(job_, member).compute;
  platform = &*std::ranges::find(platforms_, compute, &Platform::compute);
  if (platform != &platforms_.back()) platforms_.pop_back();
  return *platform;
}

bool Sweep::is_asked_to_stop() const {
  const std::vector<std::string> reasons =
      job_.all_gather(stop_reason(config_, job_.rank() == 0).value_or(""));
  return !std::ranges::all_of(reasons, &std::string::empty);
}

void Sweep::train() {
  std::vector<Member*> training;
  std::vector<Candidate> candidates;
  for (Member& member : members_) {
    if (member.launch->is_idle()) continue;
    training.push_back(&member);
    candidates.push_back(member.launch->candidate());
  }
  std::vector<Cohort> cohorts = form_cohorts(candidates);
  if (cohorts.size() > 1) {
    info(
        "The members train in {} groups, one after another, because they do not fit in memory together or "
        "need the base in different forms",
        cohorts.size());
  }
  for (Cohort& cohort : cohorts) {
    // The first always starts, so that every launch gets some work done.
    if (&cohort != &cohorts.front() && is_asked_to_stop()) {
      is_stopped_ = true;
      return;
    }
    std::vector<Member*> members;
    members.reserve(cohort.members.size());
    for (const size_t index : cohort.members) members.push_back(training[index]);
    train_cohort(std::move(cohort), members);
  }
  for (Member& member : members_) {
    if (!member.launch) continue;
    as_member(member.name, [&] {
      member.launch->load(expert_size_for(member.launch->candidate()));
      finish(member);
    });
  }
}

void Sweep::train_cohort(Cohort cohort, std::span<Member* const> members) {
  info("Training {} of the sweep's {} members on one base", members.size(), members_.size());
  const TrainingPlan plan = plan_training(cohort.hardware, cohort.config, *cohort.model, cohort.workload);
  for (size_t set = 0; Member* member : members) {
    as_member(member->name, [&] {
      member->launch->check_memory();
      member->launch->load(plan.memory.expert_size);
      member->launch->announce();
    });
    for (const AdapterSet& own : member->launch->model().adapters())
      cohort.model->adapter(set++).parameters.share(own.parameters);
  }
  for (Member* member : members)
    as_member(member->name, [&] { member->launch->begin(members.front()->launch.get()); });

  {
    Walker walker(members.front()->launch->platform(), *cohort.model, plan.memory);
    walk_together(walker, plan, members);
  }
  cohort.model.reset();
  for (Member* member : members) {
    if (member->launch) member->launch->move_parameters_to(at::kCPU);
  }
  for (Member* member : members) {
    if (!member->launch) continue;
    member->launch->move_parameters_to(member->launch->platform().device());
    as_member(member->name, [&] { finish(*member); });
  }
}

void Sweep::walk_together(Walker& walker, const TrainingPlan& plan, std::span<Member* const> members) {
  std::optional<Trace> trace;
  if (std::ranges::any_of(members, [](const Member* member) { return member->launch->config().train.trace; }))
    trace.emplace(job_, *walker.platform.world);

  std::vector<WalkRequest*> waiting;
  const auto train_member = [&](Member& member, size_t first_set) {
    try {
      Engine engine(walker, member.launch->model(), first_set);
      engine.share_walk = [&](WalkRequest& request) {
        waiting.push_back(&request);
        set_log_label("");
        Fiber::pause();
        set_log_label(member.name);
      };
      member.launch->train(engine, plan, trace ? &*trace : nullptr);
    } catch (const NumericalError& error) {
      return fail(member, kExitNumerical, error.what());
    }
    if (!member.launch->may_merge()) finish(member);  // a merge needs the memory that the base has now
  };
  std::vector<std::function<void()>> loops;
  for (size_t first_set = 0; Member* member : members) {
    loops.emplace_back(
        [&, member, first_set] { as_member(member->name, [&] { train_member(*member, first_set); }); });
    first_set += member->launch->model().adapters().size();
  }
  run_in_turns(loops, loops.size(), [&] {
    job_.set_lockstep(!waiting.empty());
    if (waiting.empty()) return;
    pass_on_stop_file(members);
    walker.run(std::exchange(waiting, {}));
  });
}

void Sweep::pass_on_stop_file(std::span<Member* const> members) const {
  if (job_.rank() != 0 || !has_stop_file(config_)) return;
  for (const Member* member : members) {
    if (member->launch) write_stop_file(member->launch->config());
  }
}

void Sweep::finish(Member& member) {
  pass_on_stop_file(std::array{&member});
  Outcome outcome{};
  try {
    outcome = member.launch->finish();
  } catch (const MergeRefused& error) {
    return fail(member, kExitBadInput, error.what());
  } catch (const NumericalError& error) {
    return fail(member, kExitNumerical, error.what());
  } catch (const StoppedError& error) {
    info("{}", error.what());
    outcome.ending = Ending::interrupted;
  }
  if (outcome.has_diverged()) return fail(member, kExitNumerical, diverged_error(outcome.progress).what());
  is_stopped_ |= outcome.ending == Ending::interrupted;
  member.launch.reset();
}

void Sweep::fail(Member& member, ExitStatus status, const char* message) {
  log_line("error: ", message);
  failed_[status].push_back(member.name);
  if (job_.rank() == 0) remove_stop_file(member.launch->config());
  member.launch.reset();
}

int Sweep::end() const {
  dist::on_rank_zero(job_, "comparing the runs", [&] {
    remove_stop_file(config_);
    std::vector<fs::path> runs;
    runs.reserve(config_.members.size());
    for (const Config& member : config_.members) runs.push_back(member.output);
    const fs::path page = config_.output / kComparisonFile;
    fmt::print("{}", compare_runs(runs, page));
    info("Their curves are in {}", page.string());
    return "";
  });
  if (is_stopped_) return kExitRunAgain;
  if (failed_.empty()) return kExitFinished;
  const auto& [status, names] = *failed_.begin();
  const std::string message = fmt::format(
      "{} of the sweep's {} members {}: {}", names.size(), members_.size(),
      status == kExitNumerical ? "diverged or met a value that is not finite" : "could not be merged",
      fmt::join(names, ", "));
  if (status == kExitNumerical) throw NumericalError("{}", message);
  throw InputError("{}", message);
}

}  // namespace

int train_sweep(dist::Job& job, const Config& config) {
  Sweep sweep(job, config);
  sweep.train();
  return sweep.end();
}

}  // namespace upcast
