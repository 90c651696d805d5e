#include "src/run/cohort.h"

#include <algorithm>

#include "src/adapter/decomposition.h"
#include "src/engine/memory_plan.h"
#include "src/support/error.h"
#include "src/support/log.h"

namespace upcast {
namespace {

bool can_share(const Candidate& first, const Candidate& second) {
  const auto needs = [](const Candidate& each) {
    const TrainConfig& train = each.config.train;
    return std::tuple(each.hardware.compute, each.config.model.storage, each.built.vocabulary.rows,
                      each.base.source.as_first_read(), each.base.identity.sampled,
                      each.base.identity.weights, train.micro_batch_tokens, train.recompute,
                      train.offload_activations);
  };
  return needs(first) == needs(second) && !shifts_base(first.config.adapter) &&
         !shifts_base(second.config.adapter);
}

Cohort cohort_of(std::span<const Candidate> candidates, std::span<const size_t> members) {
  const Candidate& first = candidates[members.front()];
  Cohort cohort{
      {members.begin(), members.end()}, first.built.model, first.config, first.hardware, first.workload};
  if (members.size() == 1) return cohort;
  std::vector<AdapterRequest> sets;
  for (const size_t index : members) {
    const Candidate& member = candidates[index];
    std::ranges::move(with_reference({member.built.model->adapter().config, member.built.vocabulary},
                                     member.built.reference),
                      std::back_inserter(sets));
    cohort.workload = cohort.workload.with(member.workload);
    if (member.config.optimizer.name == OptimizerName::adamw)
      cohort.config.optimizer.name = OptimizerName::adamw;
  }
  cohort.model = std::make_shared<Model>(first.base.source, first.config.model.storage, sets);
  return cohort;
}

bool fits(const Cohort& cohort) {
  const MemoryModel memory(*cohort.model, cohort.config, cohort.hardware, cohort.workload);
  return memory.fits(memory.choose());
}

// Halves them until they fit.
void add_cohorts(std::span<const Candidate> candidates, std::span<const size_t> members,
                 std::vector<Cohort>& cohorts) {
  if (Cohort all = cohort_of(candidates, members); members.size() == 1 || fits(all))
    return cohorts.push_back(std::move(all));
  add_cohorts(candidates, members.first(members.size() / 2), cohorts);
  add_cohorts(candidates, members.subspan(members.size() / 2), cohorts);
}

}  // namespace

std::vector<Cohort> form_cohorts(std::span<const Candidate> candidates) {
  std::vector<std::vector<size_t>> groups;
  for (size_t index = 0; index < candidates.size(); ++index) {
    const auto group = std::ranges::find_if(groups, [&](const std::vector<size_t>& each) {
      return can_share(candidates[each.front()], candidates[index]);
    });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(index);
  }
  std::vector<Cohort> cohorts;
  for (const std::vector<size_t>& group : groups) add_cohorts(candidates, group, cohorts);
  return cohorts;
}

int expert_size_for(const Candidate& run) {
  return choose_expert_size(*run.built.model, run.config, run.hardware, run.workload);
}

std::string member_name(const Config& member) {
  return member.output.filename().string();
}

void as_member(const std::string& name, const std::function<void()>& work) {
  set_log_label(name);
  try {
    work();
  } catch (const InputError& error) {
    if (name.empty()) throw;
    throw InputError("[{}] {}", name, error.what());
  }
  set_log_label("");
}

}  // namespace upcast
