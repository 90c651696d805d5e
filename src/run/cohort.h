// Which members of a sweep train together. A cohort has one model with all their adapter sets, and so one
// load of the base. Usually that is all of them.
#pragma once

#include "src/engine/workload.h"
#include "src/run/set_up.h"

namespace upcast {

// A run whose model is declared.
struct Candidate {
  const Config& config;
  const OpenedBase& base;
  const BuiltModel& built;
  Hardware hardware;
  Workload workload;
};

struct Cohort {
  std::vector<size_t> members;  // indices of the candidates
  // The members' sets, in their order. For one member, it is that member's own model.
  std::shared_ptr<Model> model;
  Config config;  // for the memory plan, like the next two
  Hardware hardware;
  Workload workload;
};

// Members are apart if they need the base otherwise, as for another compute type, or if they do not fit
// together.
std::vector<Cohort> form_cohorts(std::span<const Candidate> candidates);

// That of the memory plan for the run by itself.
int expert_size_for(const Candidate& run);

std::string member_name(const Config& member);

// Runs `work` with the member's name before every message, and before that of an InputError. An empty name is
// that of a run by itself, and adds nothing.
void as_member(const std::string& name, const std::function<void()>& work);

}  // namespace upcast
